"""Which checkpoints are best, and which may be deleted."""

import collections
import itertools
import math
import sys
from collections.abc import Container, Iterable, Sequence
from datetime import datetime, timedelta
from typing import Protocol, TypeGuard, TypeVar

from harness.config.experiment import ExperimentConfig
from harness.config.sections.searcher import Searcher
from harness.protocol.events import BY_SCRIPT
from harness.protocol.forks import ON_THE_TRUNK

_KEPT_WHILE_UNFINISHED = 2  # the newest, and one to fall back on if that is damaged
_RECENT = timedelta(minutes=1)
_MOST_RECENT_BYTES = 10**9


class Validated(Protocol):
    """A report or a checkpoint, with the validation metrics of its batch."""

    @property
    def trial_id(self) -> int: ...
    @property
    def batches(self) -> int: ...
    @property
    def metrics(self) -> dict[str, object] | None: ...


class Saved(Validated, Protocol):
    @property
    def uuid(self) -> str: ...
    @property
    def reason(self) -> str: ...
    @property
    def size(self) -> int: ...
    @property
    def created_at(self) -> str: ...


_Validated = TypeVar("_Validated", bound=Validated)
_Saved = TypeVar("_Saved", bound=Saved)


def is_a_number(value: object) -> TypeGuard[float]:
    """Return whether a reported value can be ranked and plotted. An integer may be too large for that."""
    return isinstance(value, float) or (isinstance(value, int) and abs(value) <= sys.float_info.max)


def best_first(records: Iterable[_Validated], searcher: Searcher) -> list[_Validated]:
    """Return those with the searcher's metric. NaN ranks last, and the earlier trial and then batch wins a tie."""
    ranked = []
    for record in records:
        value = (record.metrics or {}).get(searcher.metric)
        if is_a_number(value):
            score = 0 if math.isnan(value) else searcher.score(value)
            ranked.append(((math.isnan(value), score, record.trial_id, record.batches), record))
    return [record for _, record in sorted(ranked, key=lambda pair: pair[0])]


def expendable(
    newest_first: Sequence[_Saved],
    config: ExperimentConfig,
    completed_trials: Container[int],
    failed_trials: Container[int] = (),
    running_trials: Container[int] = (),
) -> list[_Saved]:
    """Return those of an experiment's checkpoints that its config does not keep."""
    settings, by_trial = config.checkpoint_storage, collections.defaultdict(list)
    for checkpoint in sorted(newest_first, key=lambda each: -each.batches):  # a script may save an earlier step later
        by_trial[checkpoint.trial_id].append(checkpoint)
    ranked = best_first(reversed(newest_first), config.searcher)
    kept = sorted(ranked, key=lambda each: each.trial_id in failed_trials)[: settings.save_experiment_best]
    # A trial that is under way may yet fail or diverge, and then ranks below all that have completed.
    kept += [each for each in ranked if each.trial_id in completed_trials][: settings.save_experiment_best]
    # With repeats, the best sample is known only at the end, and need not have the best single checkpoint.
    needs_each_best = config.searcher.repeats > 1 and settings.save_experiment_best > 0
    best_of_each = max(settings.save_trial_best, 1 if needs_each_best else 0)
    has_a_safety_period = config.runtime.safety_checkpoint_seconds is not None
    for trial_id, own in by_trial.items():
        # Automatic ones may come seconds apart, and would push out those that the user has asked for.
        counted = [own[0], *(each for each in own[1:] if each.reason != "safety" or has_a_safety_period)]
        kept += counted[: settings.save_trial_latest]
        if trial_id in running_trials and not has_a_safety_period:
            kept += _recent_safety_checkpoints(own)
        kept += best_first(own, config.searcher)[:best_of_each]
        if trial_id not in completed_trials or config.searcher.is_a_search:  # A fork's trials start from this one.
            kept += [each for each in own if each.reason == ON_THE_TRUNK][:1]
        if trial_id not in completed_trials:
            kept += own[:_KEPT_WHILE_UNFINISHED]
            kept += [each for each in own if each.reason == BY_SCRIPT]  # the script may still hold their names
            if config.entry.is_a_command:  # A resumed script passes through each training that it has finished.
                kept += [each for each in own if each.reason == "end"]
    uuids = {checkpoint.uuid for checkpoint in kept}
    return [checkpoint for checkpoint in newest_first if checkpoint.uuid not in uuids]


def _recent_safety_checkpoints(newest_first: Sequence[_Saved]) -> list[_Saved]:
    """Return those of the last minute, so that one which a user has just seen listed is still there to be used."""
    since = datetime.fromisoformat(newest_first[0].created_at) - _RECENT
    recent = [c for c in newest_first if c.reason == "safety" and datetime.fromisoformat(c.created_at) > since]
    totals = itertools.accumulate(each.size for each in recent)
    return [each for each, total in zip(recent, totals, strict=True) if total <= _MOST_RECENT_BYTES]


def passed_over(furthest_first: Iterable[str], resumed_from: str | None) -> list[str]:
    """Return the uuids that a worker tried before the one it resumed from, and so found damaged."""
    return list(itertools.takewhile(lambda uuid: uuid != resumed_from, furthest_first))
