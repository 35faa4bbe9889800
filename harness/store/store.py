"""The store, which is all of the database's tables behind one connection."""

import math

from harness.config.sections.searcher import Searcher
from harness.store.summaries.upkeep import SummarizedTables


class Store(SummarizedTables):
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
