"""The table of reported metrics.

A controller numbers its reports from 0, and keeps the count in its checkpoints. A script's reports count down from -1.
"""

import math
from collections.abc import Iterable
from typing import Any

from harness.protocol.events import MetricsReported, ScriptReported
from harness.records import ALL, MetricsRecord, Page
from harness.store.database import Database

# The plus keeps SQLite from choosing the index by number, and with that from reading all of a script's reports.
_OF_A_SCRIPT = "WHERE trial_id = ? AND kind = ? AND +number < 0"


class MetricTables(Database):
    def metrics(
        self, trial_id: int, group: str, from_batch: float = -math.inf, page: Page = ALL
    ) -> list[MetricsRecord]:
        clauses = "WHERE trial_id = ? AND kind = ? AND batches >= ? ORDER BY batches"
        return self.select(MetricsRecord, clauses, trial_id, group, from_batch, page=page)

    def last_report(self, trial_id: int, group: str) -> MetricsRecord | None:
        return self.find(MetricsRecord, "WHERE trial_id = ? AND kind = ? ORDER BY batches DESC", trial_id, group)

    def reports(self, trial_ids: Iterable[int], group: str | None, page: Page = ALL) -> list[MetricsRecord]:
        """Return the reports of one group or of all, trial by trial and in the order in which they came."""
        clauses = "WHERE trial_id IN (SELECT value FROM json_each(?)) AND kind = coalesce(?, kind)"
        return self.select(MetricsRecord, f"{clauses} ORDER BY trial_id, id", list(trial_ids), group, page=page)

    def metric_groups(self, trial_id: int) -> list[str]:
        """Return the two usual groups, and any under which a script has reported."""
        # Unlike DISTINCT, this steps from one group to the next without reading the reports in between.
        sql = """WITH RECURSIVE kinds(kind) AS (SELECT min(kind) FROM metrics WHERE trial_id = ? UNION ALL
            SELECT (SELECT min(kind) FROM metrics WHERE trial_id = ? AND kind > kinds.kind) FROM kinds
            WHERE kind NOTNULL) SELECT kind FROM kinds WHERE kind NOTNULL"""
        found = (row[0] for row in self.execute(sql, trial_id, trial_id))
        return list(dict.fromkeys(("training", "validation", *found)))

    def validations_at(self, trial_id: int, batches: Iterable[int]) -> list[MetricsRecord]:
        clauses = "WHERE trial_id = ? AND kind = 'validation' AND batches IN (SELECT value FROM json_each(?))"
        return self.select(MetricsRecord, f"{clauses} ORDER BY batches", trial_id, list(batches))

    def validation_at(self, trial_id: int, batches: int) -> dict[str, Any] | None:
        record = self.find(
            MetricsRecord, "WHERE trial_id = ? AND kind = 'validation' AND batches = ?", trial_id, batches
        )
        return record.metrics if record else None

    def add_report(self, trial_id: int, number: int, report: MetricsReported | ScriptReported) -> None:
        values = {"kind": report.group, "batches": report.batches, "metrics": report.metrics}
        self.insert(MetricsRecord, trial_id=trial_id, number=number, reported_at=report.time, **values)

    def add_script_report(self, trial_id: int, report: ScriptReported) -> None:
        """Add the report, or merge it into an earlier one of the same group and batch."""
        place = trial_id, report.group, report.batches
        if report.is_first:
            self.execute(f"DELETE FROM metrics {_OF_A_SCRIPT} AND batches >= ?", *place)
        if earlier := self.find(MetricsRecord, f"{_OF_A_SCRIPT} AND batches = ?", *place):
            self.update(earlier, metrics=earlier.metrics | report.metrics)
        else:
            lowest = self.execute("SELECT min(number) FROM metrics WHERE trial_id = ?", trial_id).fetchone()[0]
            self.add_report(trial_id, min(lowest or 0, 0) - 1, report)

    def forget_reports(self, trial_id: int, first_number: int) -> None:
        self.execute("DELETE FROM metrics WHERE trial_id = ? AND number >= ?", trial_id, first_number)
