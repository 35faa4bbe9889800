"""The store, which is all of the database's tables behind one connection."""

from typing import Any

from harness.config.sections.searcher import Searcher
from harness.policy.retention import best_first
from harness.store.checkpoints import CheckpointTables
from harness.store.metrics import MetricTables


class Store(CheckpointTables, MetricTables):
    def best_validation(self, trial_id: int, searcher: Searcher) -> tuple[float, int] | None:
        """Return the trial's best value and its batch. A checkpoint may keep one that the history has dropped."""
        records: list[Any] = [*self.metrics(trial_id, "validation"), *self.checkpoints(trial_id)]
        ranked = best_first(records, searcher)
        return (ranked[0].metrics[searcher.metric], ranked[0].batches) if ranked else None
