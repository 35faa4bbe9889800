"""The table of spans. One of level 1 covers 16 reports of a group, one of level 2 covers 16 of those, and so on."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field

from harness.store.metrics import MetricTables
from harness.store.summaries.spans import Position, Span, merged, span_of_report

_FAN_OUT = 16
_MOST_PARTS = 4 * _FAN_OUT  # A span grows when a script reports steps out of order.
_LEVELS = 5
_OF_A_LEVEL = "FROM metric_spans WHERE trial_id = ? AND kind = ? AND level = ?"
NEVER = 2**63 - 1  # is past every batch, and its negative is before every batch


_Level = tuple[int, str, int]  # a trial, a group, and the level's number


@dataclass
class ChangedReports:
    """What a transaction has done to one group of a trial's reports, by their batches."""

    written: set[int] = field(default_factory=set)
    outdated_from: int = NEVER


class SpanTable(MetricTables):
    def spans(self, trial_id: int, group: str, first: int, last: int, at_least: int) -> list[Span]:
        """Return spans that cover each report between those batches once, as coarse as leaves `at_least` of them.

        The first and the last report have spans of their own.
        """

        def cover(level: int, low: int, high: int, fewest: int) -> list[Span]:
            if level == 0:
                return list(self._spans_of(trial_id, group, 0, low, high))
            inside = list(self._spans_of(trial_id, group, level, max(low, first + 1), min(high, last - 1)))
            if len(inside) < fewest:
                return cover(level - 1, low, high, fewest)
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

    def batch_some_reports_before(self, trial_id: int, group: str, batches: int, reports: int) -> int:
        sql = "SELECT batches FROM metrics WHERE trial_id = ? AND kind = ? AND batches < ? ORDER BY batches DESC"
        row = self.execute(f"{sql} LIMIT 1 OFFSET ?", trial_id, group, batches, reports).fetchone()
        return int(row[0]) if row else -NEVER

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

    def _renew_spans(self, trial_id: int, group: str, changed: ChangedReports) -> None:
        """Work out the spans that have changed anew, and add those that are now full."""
        for level in range(1, _LEVELS + 1):
            key = trial_id, group, level
            changed.outdated_from = min(changed.outdated_from, self._rewrite_spans(key, changed))
            self.execute(f"DELETE {_OF_A_LEVEL} AND last_batch >= ?", *key, changed.outdated_from)
            parts: list[Span] = []
            for part in self._spans_of(trial_id, group, level - 1, self._start_after(key, NEVER), NEVER):
                if len(parts) >= _FAN_OUT and part.first[0] > parts[-1].last[0]:  # No batch lies in two spans.
                    self._write_span(key, merged(parts))
                    parts = []
                parts.append(part)
            if self._start_after(key, NEVER) == -NEVER and changed.outdated_from == NEVER:
                return  # This level has no span, so neither has any above it.

    def _rewrite_spans(self, key: _Level, changed: ChangedReports) -> int:
        """Merge the spans that were written into again. Return the batch from which they have to be divided anew."""
        (trial_id, group, level), done_until = key, -NEVER
        for batches in sorted(changed.written):
            if batches <= done_until:
                continue
            (last,) = self.execute(
                f"SELECT min(last_batch) {_OF_A_LEVEL} AND last_batch >= ?", *key, batches
            ).fetchone()
            if last is None or last >= changed.outdated_from:
                break
            parts = list(self._spans_of(trial_id, group, level - 1, self._start_after(key, batches), last))
            if len(parts) > _MOST_PARTS:
                return batches
            self._write_span(key, merged(parts))
            done_until = last
        return NEVER

    def _start_after(self, key: _Level, batches: int) -> int:
        """Return the batch that follows the level's last span before that batch."""
        last = self.execute(f"SELECT max(last_batch) {_OF_A_LEVEL} AND last_batch < ?", *key, batches).fetchone()[0]
        return -NEVER if last is None else int(last) + 1

    def _write_span(self, key: _Level, span: Span) -> None:
        row = *key, span.first[0], span.last[0], json.dumps(span, separators=(",", ":"))
        self.execute("INSERT OR REPLACE INTO metric_spans VALUES (?, ?, ?, ?, ?, ?)", *row)
