"""Renews the summaries in the transaction that outdates them. Triggers note the changes, so no writer can forget."""

import contextlib
import json
from collections.abc import Iterator

from harness.store.home import Home
from harness.store.summaries.span_table import NEVER, SpanTable
from harness.store.summaries.standings import StandingTable

_TRIGGERS = {
    "INSERT ON metrics": "report_changed(new.trial_id, new.kind, new.batches)",
    "UPDATE ON metrics": "report_changed(new.trial_id, new.kind, new.batches)",
    "DELETE ON metrics": "report_changed(old.trial_id, old.kind, old.batches)",
    "INSERT ON checkpoints": "result_changed(new.trial_id, new.batches)",
    "UPDATE OF state, metrics ON checkpoints": "result_changed(new.trial_id, new.batches)",
    "INSERT ON trials": "result_changed(new.id)",
    "UPDATE OF state, has_diverged, forked_at ON trials": "result_changed(new.id)",
    "UPDATE OF config ON experiments WHEN ranks_differently(old.config, new.config)": (
        "result_changed(id) FROM trials WHERE experiment_id = new.id"
    ),
}


def _ranks_differently(*configs: str) -> bool:
    old, new = (json.loads(config)["searcher"] for config in configs)
    return any(old.get(key) != new.get(key) for key in ("metric", "smaller_is_better", "repeats"))


class SummarizedTables(StandingTable, SpanTable):
    def __init__(self, home: Home, read_only: bool = False) -> None:
        # Each has the first batch that has changed.
        self._changed_reports: dict[tuple[int, str], int] = {}
        self._changed_results: dict[int, int] = {}
        super().__init__(home, read_only)
        if not read_only:
            self._connection.create_function("report_changed", 3, self._note_report)
            self._connection.create_function("result_changed", -1, self._note_result)
            self._connection.create_function("ranks_differently", 2, _ranks_differently)
            for number, (event, call) in enumerate(_TRIGGERS.items()):
                self.execute(f"CREATE TEMP TRIGGER upkeep_{number} AFTER {event} BEGIN SELECT {call}; END")

    def _note_report(self, trial_id: int, group: str, batches: int = -NEVER) -> None:
        self._changed_reports[trial_id, group] = min(batches, self._changed_reports.get((trial_id, group), batches))
        if group == "validation":
            self._note_result(trial_id, batches)

    def _note_result(self, trial_id: int, batches: int = -NEVER) -> None:
        self._changed_results[trial_id] = min(batches, self._changed_results.get(trial_id, batches))

    def _finish_migration(self) -> None:
        for (trial_id,) in self.execute("SELECT id FROM trials").fetchall():
            self._note_result(trial_id)
            for group in self.metric_groups(trial_id):
                self._note_report(trial_id, group)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        is_outermost = not self._connection.in_transaction
        with super().transaction():
            yield
            if is_outermost:
                self._renew_summaries()

    def _renew_summaries(self) -> None:
        reports, results = self._changed_reports, self._changed_results
        self._changed_reports, self._changed_results = {}, {}
        for (trial_id, group), batches in reports.items():
            self._renew_spans(trial_id, group, batches)
        if results:
            self._renew_standings(results)
