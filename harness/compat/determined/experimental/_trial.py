"""Determined's `Trial`."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import harness.client
from harness.errors import InputError
from harness.service import control
from harness.service.connection import command, connected, query
from harness.service.queries import metrics, trials
from harness.service.queries.checkpoints import Ranking
from harness.service.queries.logs.reader import LogLine, LogReader

from .. import _absent
from . import _checkpoint
from ._checkpoint import Checkpoint
from ._enums import CheckpointSortBy, OrderBy, TrialSortBy, TrialState, state_of


@dataclass(frozen=True)
class TrialMetrics:
    trial_id: int
    steps_completed: int
    group: str
    metrics: dict[str, Any]
    batch_metrics: list[dict[str, Any]] | None

    @property
    def total_batches(self) -> int:
        return self.steps_completed


class Trial:
    def __init__(self, trial_id: int) -> None:
        self.id = trial_id
        self.reload()

    def reload(self) -> None:
        self._details = details = harness.client.Trial(self.id).describe()
        self.experiment_id, self.hparams = details["experiment_id"], details["hyperparameters"]
        self.state = state_of(TrialState, details["state"])

    def kill(self) -> None:
        command(control.kill_trial, self.id)

    def iter_logs(
        self,
        follow: bool = False,
        *,
        head: int | None = None,
        tail: int | None = None,
        rank_ids: Collection[int] | None = None,
        search_text: str | None = None,
    ) -> Iterator[str]:
        def is_wanted(line: LogLine) -> bool:
            return (not rank_ids or (line.rank or 0) in rank_ids) and (search_text or "") in line.text

        with connected() as connection:
            reader = connection.query(LogReader, self.experiment_id, self.id)
            looks = connection.while_busy(self.experiment_id) if follow else [None]
            for _ in looks:
                has_ended = connection.query(trials.status, self.id).has_ended
                if tail is None:
                    lines = [f"{line.text}\n" for line in filter(is_wanted, reader.new_lines())]
                else:  # The lines before the tail count towards `head` too.
                    lines = [f"{line.text}\n" for line in reader.last_lines(max(tail, head or 0), is_wanted)]
                yield from lines[:head] if tail is None else lines[len(lines) - min(tail, len(lines)) :]
                head, tail = None if head is None else max(head - len(lines), 0), None
                if has_ended or head == 0:
                    return

    logs = iter_logs

    def iter_metrics(self, group: str) -> Iterator[TrialMetrics]:
        rows = query(metrics.history, self.id, group)
        each = query(metrics.of_each_batch, self.id) if group == "training" else {}
        return (TrialMetrics(self.id, row["batches"], group, row["metrics"], each.get(row["batches"])) for row in rows)

    stream_metrics = iter_metrics

    def stream_training_metrics(self) -> Iterator[TrialMetrics]:
        return self.iter_metrics("training")

    def stream_validation_metrics(self) -> Iterator[TrialMetrics]:
        return self.iter_metrics("validation")

    def list_checkpoints(
        self, sort_by: Any = None, order_by: Any = None, max_results: int | None = None
    ) -> list[Checkpoint]:
        return _checkpoint.listed(self.experiment_id, self.id, sort_by, order_by, max_results)

    get_checkpoints = list_checkpoints

    def top_checkpoint(self, sort_by: str | None = None, smaller_is_better: bool | None = None) -> Checkpoint:
        return _checkpoint.best(self.experiment_id, self.id, 1, Ranking(sort_by, smaller_is_better))[0]

    def select_checkpoint(
        self,
        latest: bool = False,
        best: bool = False,
        uuid: str | None = None,
        sort_by: str | None = None,
        smaller_is_better: bool | None = None,
    ) -> Checkpoint:
        if latest + best + (uuid is not None) != 1:
            raise InputError("select_checkpoint takes exactly one of latest, best and uuid.")
        if not latest:
            return Checkpoint(uuid) if uuid else self.top_checkpoint(sort_by, smaller_is_better)
        if newest := self.list_checkpoints(CheckpointSortBy.END_TIME, OrderBy.DESCENDING, 1):
            return newest[0]
        raise InputError(f"Trial {self.id} has no checkpoint. Wait for it, or see its logs.")

    def get_experiment(self) -> Any:
        from ._experiment import Experiment

        return Experiment(self.experiment_id)

    def _sort_key(self, sort_by: Any, metric: str) -> Any:
        """Return the value to sort by, or None if the trial is to come last."""
        details = self._details
        if sort_by is TrialSortBy.LATEST_VALIDATION_METRIC:
            value = next((row.metrics.get(metric) for row in list(self.iter_metrics("validation"))[-1:]), None)
        elif sort_by is TrialSortBy.BEST_VALIDATION_METRIC:
            value = (details["best_validation"] or {}).get("value")
        else:
            columns = {
                TrialSortBy.STATE: "state",
                TrialSortBy.BATCHES_PROCESSED: "batches",
                TrialSortBy.RESTARTS: "restarts",
            }
            value = details[columns.get(sort_by, "id")]
        return None if isinstance(value, float) and math.isnan(value) else value

    def __getattr__(self, name: str) -> Any:
        raise _absent.error_for("determined.experimental.Trial", name)

    def __repr__(self) -> str:
        return f"Trial(id={self.id})"
