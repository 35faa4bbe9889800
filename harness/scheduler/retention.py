"""Which checkpoints are kept: a pure function of the stored records."""

import math
from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

from harness.config.experiment import ExperimentConfig, Searcher
from harness.scheduler.store.records import CheckpointRecord

_KEPT_WHILE_UNFINISHED = 2  # the newest, and one to fall back on if that is damaged


class _Validated(Protocol):
    @property
    def batches(self) -> int: ...
    @property
    def metrics(self) -> dict[str, object] | None: ...


_Record = TypeVar("_Record", bound=_Validated)


def best_first(records: Iterable[_Record], searcher: Searcher) -> list[_Record]:
    """Those that have the searcher's metric. NaN ranks last, and the earlier wins a tie."""
    ranked = []
    for record in records:
        value = (record.metrics or {}).get(searcher.metric)
        if isinstance(value, int | float):
            score = 0 if math.isnan(value) else value if searcher.smaller_is_better else -value
            ranked.append(((math.isnan(value), score, record.batches), record))
    return [record for _, record in sorted(ranked, key=lambda pair: pair[0])]


def expendable(
    newest_first: Sequence[CheckpointRecord], config: ExperimentConfig, trial_is_completed: bool
) -> list[CheckpointRecord]:
    policy = config.checkpoint_storage
    latest = policy.save_trial_latest if trial_is_completed else max(policy.save_trial_latest, _KEPT_WHILE_UNFINISHED)
    best = max(policy.save_trial_best, policy.save_experiment_best)  # an experiment has one trial
    kept = {
        checkpoint.uuid for checkpoint in (*newest_first[:latest], *best_first(newest_first, config.searcher)[:best])
    }
    return [checkpoint for checkpoint in newest_first if checkpoint.uuid not in kept]
