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

    def seconds_of_a_completed_trial(self, experiment_id: int) -> float | None:
        """Return how long the experiment's last few completed trials took on average, from start to end."""
        query = """SELECT 86400 * avg(days) FROM (
            SELECT (SELECT sum(julianday(ended_at) - julianday(started_at)) FROM attempts WHERE trial_id = t.id) days
            FROM trials t WHERE experiment_id = ? AND state = 'COMPLETED' ORDER BY id DESC LIMIT 100)"""
        seconds: float | None = self.execute(query, experiment_id).fetchone()[0]
        return seconds

    def has_plateaued(self, trial_id: int, searcher: Searcher, until: float = math.inf) -> bool:
        """Return whether the trial's validations up to that batch have used up the searcher's patience."""
        reports = self.metrics(trial_id, "validation") if searcher.patience else []
        values = (report.metrics.get(searcher.metric) for report in reports if report.batches <= until)
        return searcher.has_plateaued(value for value in values if isinstance(value, int | float))
