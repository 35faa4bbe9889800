"""The tables of checkpoints, of unfinished uploads, and of the folders on object stores."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.checkpoint.stores.remote import Remote, is_url
from harness.protocol.events import BY_SCRIPT
from harness.protocol.forks import ON_THE_TRUNK
from harness.records import (
    ALL,
    ENDED,
    KEPT_VARIABLES,
    AttemptRecord,
    CheckpointRecord,
    CheckpointState,
    ExperimentRecord,
    Page,
    RemoteRecord,
)
from harness.store.database import placeholders
from harness.store.experiments import ExperimentTables

if TYPE_CHECKING:
    from harness.checkpoint.stores.local import Storage


class CheckpointTables(ExperimentTables):
    def checkpoints(self, trial_id: int, state: CheckpointState = CheckpointState.COMPLETED) -> list[CheckpointRecord]:
        """Return the trial's checkpoints, furthest first, and of equally far ones the newest first."""
        clauses = "WHERE trial_id = ? AND state = ? ORDER BY batches DESC, id DESC"
        return self.select(CheckpointRecord, clauses, trial_id, state)

    def checkpoints_of(
        self, trial_ids: Iterable[int], states: Iterable[CheckpointState], page: Page = ALL
    ) -> list[CheckpointRecord]:
        """Return the checkpoints in those states, trial by trial in the given order, and oldest first."""
        clauses = """JOIN json_each(?) given ON given.value = trial_id
            WHERE state IN (SELECT value FROM json_each(?)) ORDER BY given.key, checkpoints.id"""
        return self.select(CheckpointRecord, clauses, list(trial_ids), list(states), page=page)

    def experiment_checkpoints(self, experiment_id: int) -> list[CheckpointRecord]:
        """Return the checkpoints that the experiment keeps, newest first."""
        clauses = """JOIN trials ON trials.id = trial_id
            WHERE experiment_id = ? AND checkpoints.state = 'COMPLETED' ORDER BY checkpoints.id DESC"""
        return self.select(CheckpointRecord, clauses, experiment_id)

    def kept_checkpoints(
        self, experiment_id: int | None, trial_id: int | None, order: str, descends: bool, page: Page
    ) -> tuple[list[CheckpointRecord], int]:
        """Return a page of the checkpoints that are not deleted, sorted by that column, and how many there are."""
        assert order in CheckpointRecord.__dataclass_fields__
        owners = {"experiment_id": experiment_id, "trial_id": trial_id}
        given = {column: value for column, value in owners.items() if value is not None}
        clauses = "" if experiment_id is None else "JOIN trials ON trials.id = trial_id "
        clauses += "WHERE checkpoints.state IN ('COMPLETED', 'DAMAGED')" + "".join(f" AND {each} = ?" for each in given)
        total = self.execute(f"SELECT count(*) FROM checkpoints {clauses}", *given.values()).fetchone()[0]
        clauses += f" ORDER BY checkpoints.{order} {'DESC' if descends else 'ASC'}, checkpoints.id"
        return self.select(CheckpointRecord, clauses, *given.values(), page=page), total

    def checkpoints_in(self, state: CheckpointState) -> list[CheckpointRecord]:
        return self.select(CheckpointRecord, "WHERE state = ?", state)

    def checkpoint(self, uuid: str) -> CheckpointRecord | None:
        return self.find(CheckpointRecord, "WHERE uuid = ? AND state = 'COMPLETED'", uuid)

    def checkpoint_in_any_state(self, uuid: str) -> CheckpointRecord | None:
        return self.find(CheckpointRecord, "WHERE uuid = ?", uuid)

    def attach_validation(self, trial_id: int, batches: int, metrics: dict[str, Any] | None) -> None:
        """Give a validation to the checkpoints of its batch that were saved before it."""
        sql = "UPDATE checkpoints SET metrics = ? WHERE trial_id = ? AND batches = ? AND (metrics ISNULL OR reason = ?)"
        self.execute(f"{sql} AND reason != ?", metrics, trial_id, batches, BY_SCRIPT, ON_THE_TRUNK)

    def branch_point(self, experiment: ExperimentRecord) -> CheckpointRecord | None:
        """Return the checkpoint at the end of a fork's trunk, once one of its trials has replayed that."""
        if experiment.fork is None:
            return None
        clauses = """JOIN trials ON trials.id = trial_id WHERE experiment_id = ? AND reason = ?
            AND checkpoints.batches = ? AND checkpoints.state = 'COMPLETED' ORDER BY checkpoints.id DESC"""
        return self.find(CheckpointRecord, clauses, experiment.id, ON_THE_TRUNK, experiment.fork.at_batch)

    def attempt_that_saved(self, checkpoint: CheckpointRecord) -> AttemptRecord | None:
        attempts = reversed(self.attempts(checkpoint.trial_id))
        return next((each for each in attempts if self.folder_of(each).has_announced(checkpoint.uuid)), None)

    def needed_as_starts(self) -> dict[Path, int]:
        """Return the checkpoints that trials have yet to start from, each with one such experiment."""
        clauses = "WHERE start NOTNULL AND state NOT IN ('COMPLETED', 'CANCELED', 'DELETING')"
        return {
            Path(each.start.path): each.id
            for each in self.select(ExperimentRecord, clauses)
            if each.start and (each.config.searcher.is_a_search or not self.experiment_checkpoints(each.id))
        }

    def warm_start_locations(self) -> set[str]:
        starts = (each.start for each in self.select(ExperimentRecord, "WHERE start NOTNULL"))
        return {start.url or start.path for start in starts if start and not start.keeps_position}

    def storage_of(self, record: AttemptRecord | CheckpointRecord) -> "Storage":
        """Return the record's folder on this machine. For an object store, that is where files are staged."""
        from harness.checkpoint.stores.local import Storage  # It brings the manifest's models, which are slow to build.

        if is_url(record.storage):
            return Storage(self.home.staging(self.trial(record.trial_id).experiment_id, record.trial_id))
        return Storage(self.home.root / record.storage)

    def path_of(self, checkpoint: CheckpointRecord) -> Path:
        return self.storage_of(checkpoint).path_of(checkpoint.uuid)

    def location_of(self, checkpoint: CheckpointRecord) -> str:
        """Return the checkpoint's path or URL."""
        if is_url(checkpoint.storage):
            return f"{checkpoint.storage}/{checkpoint.uuid}"
        return str(self.path_of(checkpoint))

    def begin_upload(self, uuid: str, attempt: AttemptRecord) -> None:
        self.execute("INSERT INTO uploads (uuid, attempt_id) VALUES (?, ?)", uuid, attempt.id)

    def forget_upload(self, uuid: str) -> None:
        self.execute("DELETE FROM uploads WHERE uuid = ?", uuid)

    def abandoned_uploads(self) -> list[tuple[int, str, str]]:
        """Return the trial, the folder and the uuid of each upload whose attempt ended before it was announced."""
        sql = "SELECT trial_id, storage, uuid FROM uploads JOIN attempts a ON a.id = attempt_id WHERE NOT is_running"
        return self.execute(sql).fetchall()

    def experiments_done_with_their_variables(self) -> list[ExperimentRecord]:
        """Return the ended experiments that still have a shell's variables, and need them for no deletion."""
        clauses = f"""WHERE state IN ({placeholders(ENDED)})
            AND EXISTS (SELECT 1 FROM json_each(launch, '$.environment') WHERE key NOT IN {KEPT_VARIABLES})
            AND id NOT IN (SELECT experiment_id FROM trials WHERE id IN (
                SELECT trial_id FROM checkpoints WHERE state = 'DELETING' AND storage LIKE '%://%'
                UNION SELECT trial_id FROM uploads JOIN attempts a ON a.id = attempt_id))"""
        return self.select(ExperimentRecord, clauses, *ENDED)

    def remotes(self) -> list[RemoteRecord]:
        return self.select(RemoteRecord, "")

    def set_remote(self, experiment_id: int, url: str, access: dict[str, Any]) -> None:
        sql = "INSERT OR REPLACE INTO remotes (experiment_id, url, access) VALUES (?, ?, ?)"
        self.execute(sql, experiment_id, url, access)

    def remote_holding(self, url: str) -> RemoteRecord | None:
        return next((remote for remote in self.remotes() if f"{url}/".startswith(f"{remote.url}/")), None)

    def remote(self, url: str) -> Remote:
        """Return a URL that this home has stored, with the options that reach it."""
        holder = self.remote_holding(url)
        return Remote(url=url, access=holder.access if holder else {})
