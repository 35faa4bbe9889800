"""The table of spans. One of level 1 covers 16 reports of a group, one of level 2 covers 16 of those, and so on."""

import json
from collections.abc import Iterator

from harness.store.metrics import MetricTables
from harness.store.summaries.spans import Position, Span, merged, span_of_report

_FAN_OUT = 16
_LEVELS = 5
NEVER = 2**63 - 1  # is past every batch, and its negative is before every batch


class SpanTable(MetricTables):
    def spans(self, trial_id: int, group: str, first: int, last: int, at_least: int) -> list[Span]:
        """Return spans that cover each report between those batches once, as coarse as leaves `at_least` of them.

        The first and the last report have spans of their own.
        """

        def cover(level: int, low: int, high: int, at_least: int) -> list[Span]:
            if level == 0:
                return list(self._spans_of(trial_id, group, 0, low, high))
            inside = list(self._spans_of(trial_id, group, level, max(low, first + 1), min(high, last - 1)))
            if len(inside) < at_least:
                return cover(level - 1, low, high, at_least)
            before = cover(level - 1, low, inside[0].first[0] - 1, 1)
            return [*before, *inside, *cover(level - 1, inside[-1].last[0] + 1, high, 1)]

        return cover(_LEVELS, first, last, at_least)

    def position_from(self, trial_id: int, group: str, batches: int = -NEVER) -> Position | None:
        """Return the position of the group's first report at that batch or later."""
        return next((span.first for span in self._spans_of(trial_id, group, 0, batches, NEVER, most=1)), None)

    def last_batch_until(self, trial_id: int, group: str, batches: int = NEVER) -> int | None:
        sql = "SELECT max(batches) FROM metrics WHERE trial_id = ? AND kind = ? AND batches <= ?"
        found: int | None = self.execute(sql, trial_id, group, batches).fetchone()[0]
        return found

    def _spans_of(self, trial_id: int, group: str, level: int, low: int, high: int, most: int = -1) -> Iterator[Span]:
        """Yield the level's spans that lie between those batches. Level 0 is the reports themselves."""
        if level == 0:
            sql = """SELECT batches, reported_at, metrics FROM metrics
                WHERE trial_id = ? AND kind = ? AND batches BETWEEN ? AND ? ORDER BY batches, id LIMIT ?"""
            rows = self.execute(sql, trial_id, group, low, high, most)
            return (span_of_report(batches, time, json.loads(metrics)) for batches, time, metrics in rows)
        sql = """SELECT span FROM metric_spans WHERE trial_id = ? AND kind = ? AND level = ?
            AND last_batch BETWEEN ? AND ? AND first_batch >= ? ORDER BY last_batch"""
        return (Span(*json.loads(row[0])) for row in self.execute(sql, trial_id, group, level, low, high, low))

    def _renew_spans(self, trial_id: int, group: str, changed_from: int) -> None:
        """Drop the spans that a change from that batch on has outdated, and add those that are now full."""
        of_the_level = "FROM metric_spans WHERE trial_id = ? AND kind = ? AND level = ?"
        for level in range(1, _LEVELS + 1):
            key = trial_id, group, level
            has_changed = self.execute(f"DELETE {of_the_level} AND last_batch >= ?", *key, changed_from).rowcount > 0
            covered = self.execute(f"SELECT max(last_batch) {of_the_level}", *key).fetchone()[0]
            parts: list[Span] = []
            for part in self._spans_of(trial_id, group, level - 1, -NEVER if covered is None else covered + 1, NEVER):
                if len(parts) >= _FAN_OUT and part.first[0] > parts[-1].last[0]:  # No batch lies in two spans.
                    span, parts, has_changed = merged(parts), [], True
                    row = *key, span.first[0], span.last[0], json.dumps(span, separators=(",", ":"))
                    self.execute("INSERT INTO metric_spans VALUES (?, ?, ?, ?, ?, ?)", *row)
                parts.append(part)
            if not has_changed:
                return
