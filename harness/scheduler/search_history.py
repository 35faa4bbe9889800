"""Reads a search's progress from the store: whole for a command, and only what can have changed for the scheduler."""

from collections.abc import Iterable

from harness.policy.search.progress import Past, SearchProgress
from harness.records import ExperimentRecord, RungEntry, State, TrialRecord
from harness.store.store import Store


def progress_of(store: Store, experiment: ExperimentRecord) -> SearchProgress:
    return SearchProgress(experiment.config, store.trials(experiment.id), store.rung_entries(experiment.id))


def progress_of_one(store: Store, experiment: ExperimentRecord, trial: TrialRecord) -> SearchProgress:
    """Enough to tell where that trial stands."""
    return SearchProgress(experiment.config, [trial], _entries_of(store, [trial]))


def _entries_of(store: Store, trials: Iterable[TrialRecord]) -> list[RungEntry]:
    ids = ", ".join(str(trial.id) for trial in trials)
    return store.select(RungEntry, f"SELECT * FROM rung_entries WHERE trial_id IN ({ids}) ORDER BY id")


class History:
    """Remembers the trials that are at rest: completed, or saved at a rung and waiting.

    Only a verdict changes one of those, or a command. After any command it reads everything again.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._forget(None)

    def _forget(self, others_writes: int | None) -> None:
        self._others_writes = others_writes
        self._past = Past()
        self._at_rest: dict[int, tuple[TrialRecord, int, list[RungEntry]]] = {}  # with its bracket
        self._moving: set[int] = set()
        self._last_id = 0

    def progress(self, experiment: ExperimentRecord) -> SearchProgress:
        """Inside a transaction. Its `trials` are those that are not at rest."""
        store = self._store
        if experiment.config.searcher.name == "tpe":  # which learns from all of them
            return progress_of(store, experiment)
        if self._others_writes != (others_writes := store.stamp()[0]):
            self._forget(others_writes)
        sql = f"""SELECT * FROM trials WHERE id IN ({", ".join(map(str, self._moving))})
            UNION ALL SELECT * FROM trials WHERE experiment_id = ? AND id > ? ORDER BY id"""
        trials = store.select(TrialRecord, sql, experiment.id, self._last_id)
        self._last_id = max([self._last_id, *(trial.id for trial in trials)])
        progress = SearchProgress(experiment.config, trials, entries := _entries_of(store, trials))
        running = {attempt.trial_id for attempt in store.running_attempts()}
        for trial in (trial for trial in trials if trial.id not in running and _is_at_rest(trial, progress)):
            self._at_rest[trial.id] = trial, trial.number % len(progress.brackets), progress.counted_entries(trial)
            self._count(trial.id, +1)
        moving = [trial for trial in trials if trial.id not in self._at_rest]
        self._moving = {trial.id for trial in moving}
        return SearchProgress(experiment.config, moving, entries, self._past)

    def record(self, entry: RungEntry, goes_on: bool) -> None:
        self._store.update(entry, goes_on=goes_on)
        if entry.trial_id in self._at_rest:
            self._count(entry.trial_id, -1)
            del self._at_rest[entry.trial_id]
            self._moving.add(entry.trial_id)

    def _count(self, trial_id: int, change: int) -> None:
        (trial, bracket, entries), past = self._at_rest[trial_id], self._past
        past.trials[bracket] += change
        past.invalid[bracket] += change * trial.is_invalid
        for entry in entries:
            rung = past.rungs[bracket, entry.rung]
            (rung.add if change > 0 else rung.remove)(entry)
            past.waiting[bracket, entry.rung] += change * (entry.goes_on is None and trial.state is State.ACTIVE)


def _is_at_rest(trial: TrialRecord, progress: SearchProgress) -> bool:
    held = progress.held_at(trial)
    return trial.state is State.COMPLETED or bool(held and held.goes_on is None and trial.batches >= held.batches)
