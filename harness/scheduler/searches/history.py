"""Reads a search's progress from the store: whole for a command, and only what can have changed for the scheduler."""

from dataclasses import dataclass

from harness.policy.search.methods import method_of
from harness.policy.search.progress import SearchProgress, TrialsAtRest
from harness.policy.search.samples import by_sample, pooled
from harness.records import ExperimentRecord, RungEntry, State, TrialRecord
from harness.store.store import Store


def progress_of(store: Store, experiment: ExperimentRecord) -> SearchProgress:
    return SearchProgress(experiment.config, store.trials(experiment.id), store.rung_entries(experiment.id))


def progress_in_brief(store: Store, experiment: ExperimentRecord) -> SearchProgress:
    """Return progress that only counts the trials at rest. It tells what is left to do, and can decide no rung."""
    config, past = experiment.config, TrialsAtRest()
    moving = store.trials_not_at_rest(experiment.id)
    alone = SearchProgress(config, moving)
    for bracket in range(brackets := len(alone.brackets)):
        past.trials[bracket] = store.trials_in_a_bracket(experiment.id, config.searcher.repeats, brackets, bracket)
    past.trials.subtract(map(alone.bracket_of, moving))
    return SearchProgress(config, moving, store.rung_entries_of(moving), past)


def progress_of_one(store: Store, experiment: ExperimentRecord, trial: TrialRecord) -> SearchProgress:
    """Return just enough of the search's progress to tell where that trial stands."""
    return SearchProgress(experiment.config, [trial], store.rung_entries_of([trial]))


@dataclass(frozen=True)
class _Sample:
    trials: list[TrialRecord]
    bracket: int
    entries: dict[RungEntry, list[RungEntry]]  # its entry at each rung, with its trials' own


class SearchHistory:
    """Remembers the samples that are at rest: all their trials have completed, or are saved at a rung and waiting.

    Only a verdict or a command changes such a trial. After any command, all trials are read again.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._forget(None)

    def _forget(self, others_writes: int | None) -> None:
        self._others_writes = others_writes
        self._past = TrialsAtRest()
        self._at_rest: dict[int, _Sample] = {}  # under the id of each of its trials
        self._moving: set[int] = set()
        self._last_id = 0

    def progress(self, experiment: ExperimentRecord) -> SearchProgress:
        """Return the progress, whose `trials` are those that are not at rest. Call it inside a transaction."""
        store, repeats = self._store, experiment.config.searcher.repeats
        if method_of(experiment.config).sampler_module:  # Such a method learns from all trials.
            return progress_of(store, experiment)
        if self._others_writes != (others_writes := store.stamp()[0]):
            self._forget(others_writes)
        trials = store.trials_by_id(self._moving) + store.trials_after(experiment.id, self._last_id)
        self._last_id = max([self._last_id, *(trial.id for trial in trials)])
        entries = store.rung_entries_of(trials)
        progress = SearchProgress(experiment.config, trials, entries)
        running = {attempt.trial_id for attempt in store.running_attempts()}
        for own in by_sample((trial for trial in trials if trial.id not in running), repeats):
            if len(own) == repeats and (sample := _at_rest(own, progress)):
                self._at_rest |= {trial.id: sample for trial in own}
                self._count(sample, +1)
        moving = [trial for trial in trials if trial.id not in self._at_rest]
        self._moving = {trial.id for trial in moving}
        return SearchProgress(experiment.config, moving, entries, self._past)

    def record(self, entry: RungEntry, goes_on: bool) -> None:
        self._store.update(entry, goes_on=goes_on)
        if sample := self._at_rest.get(entry.trial_id):
            self._count(sample, -1)
            for trial in sample.trials:
                del self._at_rest[trial.id]
                self._moving.add(trial.id)

    def _count(self, sample: _Sample, change: int) -> None:
        bracket, past = sample.bracket, self._past
        past.trials[bracket] += change * len(sample.trials)
        past.invalid[bracket] += change * any(trial.is_invalid for trial in sample.trials)
        past.pooled |= sample.entries
        is_active = any(trial.state is State.ACTIVE for trial in sample.trials)
        for entry in sample.entries:
            rung = past.rungs[bracket, entry.rung]
            (rung.add if change > 0 else rung.remove)(entry)
            past.waiting[bracket, entry.rung] += change * (entry.goes_on is None and is_active)


def _at_rest(trials: list[TrialRecord], progress: SearchProgress) -> _Sample | None:
    """Return the sample if all its trials are at rest, and have had the same verdicts."""
    own = [progress.counted_entries(trial) for trial in trials]
    fates = {(trial.is_invalid, *(entry.goes_on for entry in each)) for trial, each in zip(trials, own, strict=True)}
    if len(fates) > 1 or not all(_is_at_rest(trial, progress) for trial in trials):
        return None
    entries = {pooled(at_a_rung, trials): list(at_a_rung) for at_a_rung in zip(*own, strict=True)}
    return _Sample(trials, progress.bracket_of(trials[0]), entries)


def _is_at_rest(trial: TrialRecord, progress: SearchProgress) -> bool:
    held = progress.held_at(trial)
    return trial.state is State.COMPLETED or bool(held and held.goes_on is None and trial.batches >= held.batches)
