"""Reads a search's progress from the store: whole for a command, and only what can have changed for the scheduler."""

from harness.policy.search.methods import method_of
from harness.policy.search.progress import SearchProgress, TrialsAtRest
from harness.records import ExperimentRecord, RungEntry, State, TrialRecord
from harness.store.store import Store


def progress_of(store: Store, experiment: ExperimentRecord) -> SearchProgress:
    return SearchProgress(experiment.config, store.trials(experiment.id), store.rung_entries(experiment.id))


def progress_of_one(store: Store, experiment: ExperimentRecord, trial: TrialRecord) -> SearchProgress:
    """Return just enough of the search's progress to tell where that trial stands."""
    return SearchProgress(experiment.config, [trial], store.rung_entries_of([trial]))


class History:
    """Remembers the trials that are at rest: completed, or saved at a rung and waiting.

    Only a verdict or a command changes such a trial. After any command, all trials are read again.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._forget(None)

    def _forget(self, others_writes: int | None) -> None:
        self._others_writes = others_writes
        self._past = TrialsAtRest()
        self._at_rest: dict[int, tuple[TrialRecord, int, list[RungEntry]]] = {}  # The int is its bracket.
        self._moving: set[int] = set()
        self._last_id = 0

    def progress(self, experiment: ExperimentRecord) -> SearchProgress:
        """Return the progress, whose `trials` are those that are not at rest. Call it inside a transaction."""
        store = self._store
        # Such a method learns from all trials, and a repeat is judged together with its sample's others.
        if method_of(experiment.config).sampler_module or experiment.config.searcher.repeats > 1:
            return progress_of(store, experiment)
        if self._others_writes != (others_writes := store.stamp()[0]):
            self._forget(others_writes)
        trials = store.trials_by_id(self._moving) + store.trials_after(experiment.id, self._last_id)
        self._last_id = max([self._last_id, *(trial.id for trial in trials)])
        entries = store.rung_entries_of(trials)
        progress = SearchProgress(experiment.config, trials, entries)
        running = {attempt.trial_id for attempt in store.running_attempts()}
        for trial in trials:
            if trial.id not in running and _is_at_rest(trial, progress):
                self._at_rest[trial.id] = trial, progress.bracket_of(trial), progress.counted_entries(trial)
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
