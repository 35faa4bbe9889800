"""The tables of experiments, trials, attempts and rung entries."""

import json
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from harness.errors import NotFound
from harness.policy.lifecycle import Action, state_after
from harness.protocol.attempt_folder import AttemptFolder, Mark
from harness.records import (
    ALL,
    BUSY,
    ENDED,
    AttemptRecord,
    ExperimentRecord,
    Page,
    Record,
    RungEntry,
    State,
    TrialRecord,
)
from harness.store.database import placeholders, timestamp
from harness.store.mirror import MirroredDatabase

_IS_BUSY = f"state IN ({placeholders(BUSY)})"


class Title(NamedTuple):
    name: str | None
    description: str | None
    labels: list[str]


class ExperimentTables(MirroredDatabase):
    def transition(self, record: ExperimentRecord | TrialRecord, action: Action, **values: Any) -> None:
        """Change the record's state as the life cycle says, along with other columns. It may raise InputError."""
        state = state_after(record, action)
        if state is not record.state:
            values["state"] = state
            if state in (State.ACTIVE, *ENDED):
                values.setdefault("ended_at", timestamp() if state in ENDED else None)
        if values:
            super().update(record, **values)

    def reopen(self, trial: TrialRecord, **values: Any) -> None:
        """Make a trial active again, with its failures forgiven."""
        afresh = {"restarts": 0, "restart_state": trial.restart_state.forgiven(), "restart_at": 0}
        self.transition(trial, Action.CONTINUE, message=None, has_diverged=False, **afresh | values)

    def update(self, record: Record, **values: Any) -> None:
        has_a_life_cycle = isinstance(record, ExperimentRecord | TrialRecord)
        assert not (has_a_life_cycle and "state" in values), "a state changes only through `transition`"
        super().update(record, **values)

    def restore_experiment(self, experiment: ExperimentRecord) -> None:
        """Put back an experiment's record as its folder has it, whatever the database says."""
        if self.find_experiment(experiment.id) is None:
            self.insert(ExperimentRecord, **vars(experiment))
        else:
            super().update(experiment, **vars(experiment))

    def delete_experiment(self, experiment_id: int) -> None:
        self.execute("DELETE FROM experiments WHERE id = ?", experiment_id)

    def find_experiment(self, experiment_id: int) -> ExperimentRecord | None:
        return self.find(ExperimentRecord, "WHERE id = ?", experiment_id)

    def experiment(self, experiment_id: int) -> ExperimentRecord:
        if experiment := self.find_experiment(experiment_id):
            return experiment
        raise NotFound(f"There is no experiment {experiment_id} in {self.home.root}. See `harness experiment list`.")

    def experiment_of(self, trial_id: int) -> ExperimentRecord:
        return self.experiment(self.trial(trial_id).experiment_id)

    def experiments(self, with_archived: bool = True, page: Page = ALL) -> list[ExperimentRecord]:
        return self.select(ExperimentRecord, "WHERE ? OR NOT is_archived ORDER BY id", with_archived, page=page)

    def experiment_ids(self, states: Iterable[State], is_archived: bool) -> list[int]:
        sql = "SELECT id FROM experiments WHERE state IN (SELECT value FROM json_each(?)) AND is_archived = ?"
        return sorted(row[0] for row in self.execute(sql, list(states), is_archived))

    def experiment_titles(self) -> dict[int, Title]:
        """Return what each experiment is called, without the cost of checking its config."""
        configs = ((row[0], json.loads(row[1])) for row in self.execute("SELECT id, config FROM experiments"))
        return {number: Title(each["name"], each["description"], each["labels"]) for number, each in configs}

    def version_of_the_experiments(self) -> str:
        """Return a text that changes whenever an experiment is created, changed or deleted, or an attempt begins."""
        return f"{self._revision()}.{self.execute('SELECT count(*) FROM experiments').fetchone()[0]}"

    def busy_experiments(self) -> list[ExperimentRecord]:
        return self.select(ExperimentRecord, f"WHERE {_IS_BUSY} ORDER BY id", *BUSY)

    def experiments_from(self, code_path: Path) -> list[ExperimentRecord]:
        """Return the experiments that were submitted from that code folder, newest first."""
        return self.select(ExperimentRecord, "WHERE code_path = ? ORDER BY id DESC", str(code_path))

    def has_work(self) -> bool:
        """Return whether a scheduler on this machine has work. Trials on another machine's slots need one there."""
        is_for_this_host = "coalesce(json_extract(launch, '$.host') = ?, true)"
        sql = f"SELECT 1 FROM experiments WHERE {_IS_BUSY} AND (state != 'ACTIVE' OR {is_for_this_host}) LIMIT 1"
        return self.execute(sql, *BUSY, socket.gethostname()).fetchone() is not None

    def find_trial(self, trial_id: int) -> TrialRecord | None:
        return self.find(TrialRecord, "WHERE id = ?", trial_id)

    def trial(self, trial_id: int) -> TrialRecord:
        if trial := self.find_trial(trial_id):
            return trial
        raise NotFound(f"There is no trial {trial_id} in {self.home.root}. `harness experiment describe` lists them.")

    def trials(self, experiment_id: int, page: Page = ALL) -> list[TrialRecord]:
        return self.select(TrialRecord, "WHERE experiment_id = ? ORDER BY id", experiment_id, page=page)

    def numbered_trial(self, experiment_id: int, number: int) -> TrialRecord | None:
        return self.find(TrialRecord, "WHERE experiment_id = ? AND number = ?", experiment_id, number)

    def trials_by_id(self, ids: Iterable[int]) -> list[TrialRecord]:
        return self.select(TrialRecord, "WHERE id IN (SELECT value FROM json_each(?)) ORDER BY id", list(ids))

    def trials_after(self, experiment_id: int, trial_id: int) -> list[TrialRecord]:
        return self.select(TrialRecord, "WHERE experiment_id = ? AND id > ? ORDER BY id", experiment_id, trial_id)

    def trials_not_at_rest(self, experiment_id: int) -> list[TrialRecord]:
        """Return all but the trials that have completed with a result, or are saved at a rung and go no further yet."""
        clauses = """INDEXED BY trials_without_a_result WHERE experiment_id = ? AND (state != 'COMPLETED' OR is_invalid)
            AND (state != 'ACTIVE' OR id IN (SELECT trial_id FROM attempts WHERE is_running = 1) OR NOT EXISTS (
                SELECT 1 FROM rung_entries e
                WHERE trial_id = trials.id AND goes_on IS NOT 1 AND e.batches <= trials.batches
            )) ORDER BY id"""
        return self.select(TrialRecord, clauses, experiment_id)

    def trials_in_a_bracket(self, experiment_id: int, repeats: int, brackets: int, bracket: int) -> int:
        sql = "SELECT count(*) FROM trials WHERE experiment_id = ? AND number / ? % ? = ?"
        return int(self.execute(sql, experiment_id, repeats, brackets, bracket).fetchone()[0])

    def children_of(self, trial_id: int, page: Page = ALL) -> list[TrialRecord]:
        return self.select(TrialRecord, "WHERE parent_id = ? ORDER BY id", trial_id, page=page)

    def advance_trial(self, trial_id: int, batches: int) -> None:
        self.execute("UPDATE trials SET batches = max(batches, ?) WHERE id = ?", batches, trial_id)

    def attempts(self, trial_id: int) -> list[AttemptRecord]:
        return self.select(AttemptRecord, "WHERE trial_id = ? ORDER BY number", trial_id)

    def find_attempt(self, trial_id: int, number: int) -> AttemptRecord | None:
        return self.find(AttemptRecord, "WHERE trial_id = ? AND number = ?", trial_id, number)

    def newest_attempt(self, experiment_id: int) -> AttemptRecord | None:
        clauses = "JOIN trials ON trials.id = trial_id WHERE experiment_id = ? ORDER BY attempts.id DESC"
        return self.find(AttemptRecord, clauses, experiment_id)

    def running_attempts(self) -> list[AttemptRecord]:
        return self.select(AttemptRecord, "WHERE is_running = 1")

    def running_attempts_of(self, experiment_id: int) -> list[AttemptRecord]:
        clauses = "WHERE is_running = 1 AND (SELECT experiment_id FROM trials WHERE trials.id = trial_id) = ?"
        return self.select(AttemptRecord, clauses, experiment_id)

    def add_attempt(self, trial_id: int, number: int, **values: Any) -> None:
        values = {"is_running": True, "started_at": timestamp()} | values
        self.insert(AttemptRecord, trial_id=trial_id, number=number, **values)

    def attempt_storages(self) -> list[str]:
        return [row[0] for row in self.execute("SELECT DISTINCT storage FROM attempts")]

    def folder_of(self, attempt: AttemptRecord) -> AttemptFolder:
        return self.home.attempt(self.trial(attempt.trial_id).experiment_id, attempt.trial_id, attempt.number)

    def was_attached(self, attempts: list[AttemptRecord]) -> bool:
        """Return whether the last of these attempts trained in a script's own loop, or in a library's."""
        return bool(attempts) and self.folder_of(attempts[-1]).was_done(Mark.ATTACHED)

    def rung_entries(self, experiment_id: int) -> list[RungEntry]:
        """Return the entries of the experiment's trials, in the order in which they came."""
        clauses = "JOIN trials ON trials.id = trial_id WHERE experiment_id = ? ORDER BY rung_entries.id"
        return self.select(RungEntry, clauses, experiment_id)

    def rung_entries_of(self, trials: Iterable[TrialRecord]) -> list[RungEntry]:
        ids = [trial.id for trial in trials]
        return self.select(RungEntry, "WHERE trial_id IN (SELECT value FROM json_each(?)) ORDER BY id", ids)

    def enter_rung(self, trial_id: int, rung: int, batches: int, score: float | None) -> None:
        """Record a trial's result at a rung, unless it has one there. SQLite stores NaN as NULL."""
        sql = "INSERT OR IGNORE INTO rung_entries (trial_id, rung, batches, score) VALUES (?, ?, ?, ?)"
        self.execute(sql, trial_id, rung, batches, score)

    def forget_rung_entries(self, trial_id: int) -> None:
        self.execute("DELETE FROM rung_entries WHERE trial_id = ?", trial_id)
