"""Renews the summaries in the transaction that outdates them. Triggers note the changes, so no writer can forget."""

import collections
import contextlib
import json
from collections.abc import Iterator

from harness.store.home import Home
from harness.store.summaries.span_table import NEVER, ChangedReports, SpanTable
from harness.store.summaries.standings import StandingTable

_TRIGGERS = {
    "INSERT ON metrics": "report_changed(new.trial_id, new.kind, new.batches, false)",
    "UPDATE ON metrics": "report_changed(new.trial_id, new.kind, new.batches, false)",
    "DELETE ON metrics": "report_changed(old.trial_id, old.kind, old.batches, true)",
    "INSERT ON checkpoints": "result_changed(new.trial_id, new.batches)",
    "UPDATE OF state, metrics ON checkpoints": "result_changed(new.trial_id, new.batches)",
    "INSERT ON trials": "trial_changed(new.id)",
    "UPDATE OF state, has_diverged, forked_at ON trials": "trial_changed(new.id)",
    "UPDATE OF config ON experiments WHEN ranks_differently(old.config, new.config)": (
        "trial_changed(id) FROM trials WHERE experiment_id = new.id"
    ),
}


def _ranks_differently(*configs: str) -> bool:
    old, new = (json.loads(config)["searcher"] for config in configs)
    return any(old.get(key) != new.get(key) for key in ("metric", "smaller_is_better", "repeats"))


class SummarizedTables(StandingTable, SpanTable):
    def __init__(self, home: Home, read_only: bool = False) -> None:
        self._changed_reports: dict[tuple[int, str], ChangedReports] = collections.defaultdict(ChangedReports)
        self._changed_results: dict[int, set[int] | None] = {}  # Each trial has the batches, or None for all.
        super().__init__(home, read_only)
        if not read_only:
            self._connection.create_function("report_changed", 4, self._note_report)
            self._connection.create_function("result_changed", 2, self._note_result)
            self._connection.create_function("trial_changed", 1, self._note_trial)
            self._connection.create_function("ranks_differently", 2, _ranks_differently)
            for number, (event, call) in enumerate(_TRIGGERS.items()):
                self.execute(f"CREATE TEMP TRIGGER upkeep_{number} AFTER {event} BEGIN SELECT {call}; END")

    def _note_report(self, trial_id: int, group: str, batches: int, is_deleted: bool) -> None:
        changed = self._changed_reports[trial_id, group]
        if is_deleted:
            changed.outdated_from = min(changed.outdated_from, batches)
        else:
            changed.written.add(batches)
        if group == "validation":
            self._note_result(trial_id, batches)

    def _note_result(self, trial_id: int, batches: int) -> None:
        if (changed := self._changed_results.setdefault(trial_id, set())) is not None:
            changed.add(batches)

    def _note_trial(self, trial_id: int) -> None:
        self._changed_results[trial_id] = None

    def _finish_migration(self) -> None:
        for (trial_id,) in self.execute("SELECT id FROM trials").fetchall():
            self._note_trial(trial_id)
            for group in self.metric_groups(trial_id):
                self._changed_reports[trial_id, group].outdated_from = -NEVER

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        is_outermost = not self._connection.in_transaction
        with super().transaction():
            yield
            if is_outermost:
                self._renew_summaries()

    def _renew_summaries(self) -> None:
        while self._changed_reports:
            (trial_id, group), changed = self._changed_reports.popitem()
            self._renew_spans(trial_id, group, changed)
        if results := self._changed_results:
            self._changed_results = {}
            self._renew_standings(results)
