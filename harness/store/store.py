"""The questions that the scheduler and the commands ask of the database."""

import socket
from pathlib import Path
from typing import Any

from harness.checkpoint.stores.local import Storage
from harness.checkpoint.stores.remote import Remote, is_url
from harness.errors import InputError
from harness.executors.slurm.job_folder import JOB, JobFolder
from harness.records import (
    BUSY,
    ENDED,
    AttemptRecord,
    CheckpointRecord,
    CheckpointState,
    ExperimentRecord,
    MetricsRecord,
    RemoteRecord,
    RungEntry,
    TrialRecord,
)
from harness.service.submit.environment import KEPT_VARIABLES
from harness.store.mirror import MirroredDatabase

_IS_BUSY = f"state IN ({', '.join('?' * len(BUSY))})"
_KEPT_VARIABLES = ", ".join(map(repr, KEPT_VARIABLES))
_IS_FOR_THIS_HOST = "coalesce(json_extract(launch, '$.host') = ?, true)"


class Store(MirroredDatabase):
    def experiment(self, experiment_id: int) -> ExperimentRecord:
        for experiment in self.select(ExperimentRecord, "SELECT * FROM experiments WHERE id = ?", experiment_id):
            return experiment
        raise InputError(f"There is no experiment {experiment_id} in {self.home.root}. See `harness experiment list`.")

    def experiments(self) -> list[ExperimentRecord]:
        return self.select(ExperimentRecord, "SELECT * FROM experiments ORDER BY id")

    def busy_experiments(self) -> list[ExperimentRecord]:
        return self.select(ExperimentRecord, f"SELECT * FROM experiments WHERE {_IS_BUSY} ORDER BY id", *BUSY)

    def experiments_from(self, code_path: Path) -> list[ExperimentRecord]:
        """Newest first."""
        sql = "SELECT * FROM experiments WHERE code_path = ? ORDER BY id DESC"
        return self.select(ExperimentRecord, sql, str(code_path))

    def forget_shell_variables(self) -> None:
        """Drop the submitter's variables from each experiment that has ended and has nothing left to delete."""
        sql = f"""SELECT * FROM experiments e WHERE state IN ({", ".join("?" * len(ENDED))})
            AND EXISTS (SELECT 1 FROM json_each(launch, '$.environment') WHERE key NOT IN ({_KEPT_VARIABLES}))
            AND id NOT IN (SELECT experiment_id FROM trials WHERE id IN (
                SELECT trial_id FROM checkpoints WHERE state = 'DELETING' AND storage LIKE '%://%'
                UNION SELECT trial_id FROM uploads JOIN attempts a ON a.id = attempt_id))"""
        with self.transaction():
            for experiment in self.select(ExperimentRecord, sql, *ENDED):
                for job in self.home.experiment(experiment.id).glob(f"trial-*/attempt-*/{JOB}"):
                    JobFolder(job).forget_variables()
                self.update(experiment, launch=experiment.launch.without_the_shell())

    def has_work(self) -> bool:
        """For a scheduler on this machine. Trials on another's own slots have to wait for one there."""
        sql = f"SELECT 1 FROM experiments WHERE {_IS_BUSY} AND (state != 'ACTIVE' OR {_IS_FOR_THIS_HOST}) LIMIT 1"
        return self.execute(sql, *BUSY, socket.gethostname()).fetchone() is not None

    def trial(self, trial_id: int) -> TrialRecord:
        for trial in self.select(TrialRecord, "SELECT * FROM trials WHERE id = ?", trial_id):
            return trial
        raise InputError(f"There is no trial {trial_id} in {self.home.root}. `harness experiment describe` lists them.")

    def trials(self, experiment_id: int) -> list[TrialRecord]:
        return self.select(TrialRecord, "SELECT * FROM trials WHERE experiment_id = ? ORDER BY id", experiment_id)

    def attempts(self, trial_id: int) -> list[AttemptRecord]:
        return self.select(AttemptRecord, "SELECT * FROM attempts WHERE trial_id = ? ORDER BY number", trial_id)

    def running_attempts(self) -> list[AttemptRecord]:
        return self.select(AttemptRecord, "SELECT * FROM attempts WHERE is_running = 1")

    def metrics(self, trial_id: int, kind: str) -> list[MetricsRecord]:
        sql = "SELECT * FROM metrics WHERE trial_id = ? AND kind = ? ORDER BY batches"
        return self.select(MetricsRecord, sql, trial_id, kind)

    def metric_groups(self, trial_id: int) -> list[str]:
        """A script may report under names of its own."""
        found = (row[0] for row in self.execute("SELECT DISTINCT kind FROM metrics WHERE trial_id = ?", trial_id))
        return list(dict.fromkeys(("training", "validation", *found)))

    def validation_at(self, trial_id: int, batches: int) -> dict[str, Any] | None:
        sql = "SELECT * FROM metrics WHERE trial_id = ? AND kind = 'validation' AND batches = ?"
        return next((record.metrics for record in self.select(MetricsRecord, sql, trial_id, batches)), None)

    def checkpoints(self, trial_id: int, state: CheckpointState = CheckpointState.COMPLETED) -> list[CheckpointRecord]:
        """Furthest first, and of those the newest."""
        sql = "SELECT * FROM checkpoints WHERE trial_id = ? AND state = ? ORDER BY batches DESC, id DESC"
        return self.select(CheckpointRecord, sql, trial_id, state)

    def checkpoint(self, uuid: str) -> CheckpointRecord | None:
        sql = "SELECT * FROM checkpoints WHERE uuid = ? AND state = ?"
        return next(iter(self.select(CheckpointRecord, sql, uuid, CheckpointState.COMPLETED)), None)

    def checkpoint_in_any_state(self, uuid: str) -> CheckpointRecord | None:
        return next(iter(self.select(CheckpointRecord, "SELECT * FROM checkpoints WHERE uuid = ?", uuid)), None)

    def experiments_checkpoints(self, experiment_id: int) -> list[CheckpointRecord]:
        """Newest first."""
        sql = """SELECT c.* FROM checkpoints c JOIN trials t ON t.id = c.trial_id
            WHERE t.experiment_id = ? AND c.state = 'COMPLETED' ORDER BY c.id DESC"""
        return self.select(CheckpointRecord, sql, experiment_id)

    def rung_entries(self, experiment_id: int) -> list[RungEntry]:
        """In the order in which they came."""
        sql = "SELECT r.* FROM rung_entries r JOIN trials t ON t.id = r.trial_id WHERE experiment_id = ? ORDER BY r.id"
        return self.select(RungEntry, sql, experiment_id)

    def needed_as_starts(self) -> dict[Path, int]:
        """The checkpoints that trials have yet to start from, each with one such experiment."""
        sql = """SELECT * FROM experiments e
            WHERE start IS NOT NULL AND state NOT IN ('COMPLETED', 'CANCELED', 'DELETING')"""
        return {
            Path(each.start.path): each.id
            for each in self.select(ExperimentRecord, sql)
            if each.start and (each.config.searcher.is_a_search or not self.experiments_checkpoints(each.id))
        }

    def named_as_warm_starts(self) -> set[str]:
        """Their locations."""
        starts = (each.start for each in self.select(ExperimentRecord, "SELECT * FROM experiments WHERE start NOTNULL"))
        return {start.url or start.path for start in starts if start and not start.keeps_position}

    def checkpoints_in(self, state: CheckpointState) -> list[CheckpointRecord]:
        return self.select(CheckpointRecord, "SELECT * FROM checkpoints WHERE state = ?", state)

    def storage_of(self, record: AttemptRecord | CheckpointRecord) -> Storage:
        """On this machine. For an object store, that is where the trial stages its files."""
        if is_url(record.storage):
            return Storage(self.home.staging(self.trial(record.trial_id).experiment_id, record.trial_id))
        return Storage(self.home.root / record.storage)

    def path_of(self, checkpoint: CheckpointRecord) -> Path:
        return self.storage_of(checkpoint).path_of(checkpoint.uuid)

    def location_of(self, checkpoint: CheckpointRecord) -> str:
        """Its path or URL."""
        if is_url(checkpoint.storage):
            return f"{checkpoint.storage}/{checkpoint.uuid}"
        return str(self.path_of(checkpoint))

    def remotes(self) -> list[RemoteRecord]:
        return self.select(RemoteRecord, "SELECT * FROM remotes")

    def remote_holding(self, url: str) -> RemoteRecord | None:
        return next((remote for remote in self.remotes() if f"{url}/".startswith(f"{remote.url}/")), None)

    def remote(self, url: str) -> Remote:
        """For a URL that this home has stored."""
        holder = self.remote_holding(url)
        return Remote(url=url, access=holder.access if holder else {})
