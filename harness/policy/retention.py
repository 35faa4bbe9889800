"""Which checkpoints are kept, which follows from the stored records alone."""

import collections
import math
from collections.abc import Container, Iterable, Sequence
from typing import Any, Protocol, TypeVar

from harness.config.experiment import ExperimentConfig
from harness.config.sections.searcher import Searcher
from harness.protocol.events import BY_SCRIPT
from harness.records import CheckpointRecord, CheckpointState, ExperimentRecord, State, TrialRecord
from harness.store.store import Store

KEPT_WHILE_UNFINISHED = 2  # the newest, and one to fall back on if that is damaged


class _Validated(Protocol):
    @property
    def trial_id(self) -> int: ...
    @property
    def batches(self) -> int: ...
    @property
    def metrics(self) -> dict[str, object] | None: ...


_Record = TypeVar("_Record", bound=_Validated)


def best_first(records: Iterable[_Record], searcher: Searcher) -> list[_Record]:
    """Return those with the searcher's metric. NaN ranks last, and the earlier trial and then batch wins a tie."""
    ranked = []
    for record in records:
        value = (record.metrics or {}).get(searcher.metric)
        if isinstance(value, int | float):
            score = 0 if math.isnan(value) else searcher.score(value)
            ranked.append(((math.isnan(value), score, record.trial_id, record.batches), record))
    return [record for _, record in sorted(ranked, key=lambda pair: pair[0])]


def best_validation(store: Store, trial: TrialRecord, searcher: Searcher) -> Any:
    """A record with `metrics` and `batches`, or None. A checkpoint may keep one that the history has dropped."""
    records: list[Any] = [*store.metrics(trial.id, "validation"), *store.checkpoints(trial.id)]
    return next(iter(best_first(records, searcher)), None)


def expendable(
    newest_first: Sequence[CheckpointRecord], config: ExperimentConfig, completed_trials: Container[int]
) -> list[CheckpointRecord]:
    """Of all an experiment's checkpoints."""
    policy, by_trial = config.checkpoint_storage, collections.defaultdict(list)
    for checkpoint in sorted(newest_first, key=lambda each: -each.batches):  # a script may save an earlier step later
        by_trial[checkpoint.trial_id].append(checkpoint)
    kept = best_first(reversed(newest_first), config.searcher)[: policy.save_experiment_best]
    for trial_id, own in by_trial.items():
        latest = max(policy.save_trial_latest, 0 if trial_id in completed_trials else KEPT_WHILE_UNFINISHED)
        kept += [*own[:latest], *best_first(own, config.searcher)[: policy.save_trial_best]]
        # A script may still hold their names.
        kept += [each for each in own if each.reason == BY_SCRIPT and trial_id not in completed_trials]
    uuids = {checkpoint.uuid for checkpoint in kept}
    return [checkpoint for checkpoint in newest_first if checkpoint.uuid not in uuids]


def apply_retention(store: Store, experiment: ExperimentRecord, changed: Sequence[TrialRecord] | None = None) -> None:
    """Only marks. The files go once this has committed. Other trials matter only to `save_experiment_best`."""
    if changed is None or experiment.config.checkpoint_storage.save_experiment_best:
        trials, checkpoints = store.trials(experiment.id), store.experiments_checkpoints(experiment.id)
    else:
        trials = [store.trial(trial.id) for trial in changed]
        checkpoints = [checkpoint for trial in trials for checkpoint in store.checkpoints(trial.id)]
    completed = {trial.id for trial in trials if trial.state is State.COMPLETED}
    doomed = expendable(checkpoints, experiment.config, completed)
    doomed += [each for each in store.checkpoints_in(CheckpointState.DAMAGED) if each.trial_id in completed]
    needed = {*map(str, store.needed_as_starts()), *store.named_as_warm_starts()} if doomed else set()
    for checkpoint in doomed:
        if store.location_of(checkpoint) not in needed:
            store.update(checkpoint, state=CheckpointState.DELETING)
