"""Sends metrics to the scheduler and to TensorBoard."""

import contextlib
import sys
from collections.abc import Callable, Mapping
from typing import Any, Literal

from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from harness.protocol.events import MetricsReported
from harness.protocol.log_lines import metrics_line
from harness.protocol.side_files import batch_metrics
from harness.training.metrics import as_columns, reportable
from harness.training.reporting.attempt import Attempt
from trial_api._runtime import Run, torch_internals


def supersede_tensorboard(run: Run, from_batch: int) -> None:
    """Have TensorBoard drop what earlier attempts wrote from this batch on, so that curves stay unbroken."""
    if run.backend.distributed.rank and not run.tensorboard_path.exists():
        return  # the other ranks have a folder only if the trial writes there
    marker = Event(session_log=SessionLog(status=SessionLog.START))
    torch_internals.tensorboard_file_writer(run.open_tensorboard())().add_event(marker, step=from_batch)


class Reporter:
    def __init__(self, run: Run, attempt: Attempt, total_batches: Callable[[], int]) -> None:
        self._run = run
        self._attempt = attempt
        self._total_batches = total_batches
        self.reports = 0

    def report(self, group: Literal["training", "validation"], batches: int, metrics: Mapping[str, Any]) -> None:
        values = reportable(metrics)
        position = {"batches": batches, "epochs": self._run.epochs.epoch_of(batches)}
        added = {name: value for name, value in position.items() if name not in values}
        self._attempt.emit(MetricsReported(self.reports, group, batches, values | added))
        self.reports += 1
        if self._run.backend.distributed.rank:
            return
        with contextlib.suppress(OSError):  # The log's disk is full.
            print(metrics_line(group, batches, self._total_batches(), values), file=sys.stderr)
        if self._run.logs_to_tensorboard:
            for name, value in values.items():
                if isinstance(value, int | float):
                    self._run.open_tensorboard().add_scalar(f"{group}/{name}", value, batches)

    def record_batch_metrics(self, batches: int, each: list[dict[str, Any]]) -> None:
        if self._attempt.rank == 0:
            batch_metrics.append(self._attempt.folder, batches, as_columns(each))

    def state_dict(self) -> dict[str, Any]:
        return {"reports": self.reports}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reports = state["reports"]
