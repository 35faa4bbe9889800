"""The store, which is all of the database's tables behind one connection."""

import math
from collections.abc import Sequence
from typing import Any

from harness.config.sections.searcher import Searcher
from harness.policy.retention import best_first
from harness.policy.search.samples import SampleResult, rank_samples
from harness.records import State, TrialRecord
from harness.store.checkpoints import CheckpointTables
from harness.store.metrics import MetricTables


class Store(CheckpointTables, MetricTables):
    def best_validation(self, trial_id: int, searcher: Searcher) -> tuple[float, int] | None:
        """Return the trial's best value and its batch. A checkpoint may keep one that the history has dropped."""
        records: list[Any] = [*self.metrics(trial_id, "validation"), *self.checkpoints(trial_id)]
        trial = self.trial(trial_id)
        if (forked_at := trial.forked_at) is not None:  # Its parent's results are not its own, unless it ends on them.
            ends_there = trial.state is State.COMPLETED and trial.batches == forked_at
            records = [each for each in records if each.batches >= (forked_at if ends_there else forked_at + 1)]
        ranked = best_first(records, searcher)
        return (ranked[0].metrics[searcher.metric], ranked[0].batches) if ranked else None

    def ranked_samples(self, trials: Sequence[TrialRecord], searcher: Searcher) -> list[SampleResult]:
        bests = {trial.id: best[0] for trial in trials if (best := self.best_validation(trial.id, searcher))}
        return rank_samples(trials, bests, searcher)

    def seconds_trained(self, experiment_id: int) -> float:
        """Return the time that the experiment's ended attempts have trained for."""
        query = """SELECT total(json_extract(usage, '$.seconds')) FROM attempts JOIN trials ON trials.id = trial_id
            WHERE experiment_id = ?"""
        return float(self.execute(query, experiment_id).fetchone()[0])

    def has_plateaued(self, trial_id: int, searcher: Searcher, until: float = math.inf) -> bool:
        """Return whether the trial's validations up to that batch have used up the searcher's patience."""
        reports = self.metrics(trial_id, "validation") if searcher.patience else []
        values = (report.metrics.get(searcher.metric) for report in reports if report.batches <= until)
        return searcher.has_plateaued(value for value in values if isinstance(value, int | float))
