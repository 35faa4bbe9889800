"""`core_context.train`: metrics and progress."""

import contextlib
import enum
import logging
import operator
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.config.sections.base import LARGEST_COUNT
from harness.integrations.core.attempt_client import AttemptClient
from harness.protocol.log_lines import metrics_line, print_line
from harness.protocol.side_files import batch_metrics as each_batch
from harness.protocol.side_files.metadata import OF_THE_TRIAL, Metadata
from harness.protocol.supervision.rank_folder import RankEnding
from harness.training.reporting.plots import Plots

_log = logging.getLogger("harness")


class EarlyExitReason(enum.Enum):
    INVALID_HP = "EXITED_REASON_INVALID_HP"
    USER_REQUESTED_STOP = "EXITED_REASON_USER_REQUESTED_STOP"


def in_jsons_types(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value  # tensors, arrays and NumPy's scalars
    if isinstance(value, Mapping):
        return {str(name): in_jsons_types(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [in_jsons_types(item) for item in value]
    return value if isinstance(value, int | float | str) else None


def as_steps(value: Any) -> int:
    with contextlib.suppress(TypeError):
        steps = operator.index(int(value) if isinstance(value, float) and value.is_integer() else value)
        if 0 <= steps <= LARGEST_COUNT:
            return steps
    raise ValueError(f"steps_completed is {value!r}. Give a whole number of at least 0.")


class TrainContext:
    def __init__(self, client: AttemptClient | None, tensorboard: Path, writes_tensorboard: bool) -> None:
        self._client = client
        self._tensorboard = tensorboard
        self._plots = Plots(tensorboard) if writes_tensorboard else None
        self._metadata: dict[str, Any] | None = None
        self._said_no_time = False

    def report_training_metrics(
        self, steps_completed: int, metrics: Mapping[str, Any], batch_metrics: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        self.report_metrics("training", steps_completed, metrics)
        if batch_metrics and self._client:
            names = dict.fromkeys(name for each in batch_metrics for name in each)
            columns = {name: [each.get(name) for each in batch_metrics] for name in names}
            each_batch.append(self._client.folder, as_steps(steps_completed), in_jsons_types(columns))

    def report_validation_metrics(self, steps_completed: int, metrics: Mapping[str, Any]) -> None:
        self.report_metrics("validation", steps_completed, metrics)

    def report_metrics(self, group: str, steps_completed: int, metrics: Mapping[str, Any]) -> None:
        if not (isinstance(group, str) and group and isinstance(metrics, Mapping)):
            raise ValueError(f"A report takes a group's name and a dict of metrics, got {group!r} and {metrics!r}.")
        steps, values, client = as_steps(steps_completed), in_jsons_types(metrics), self._client
        print_line(metrics_line(group, steps, None, values))
        if client is None:
            return
        client.record(group, steps, values)
        if self._plots is not None:
            self._plots.add(group, steps, values)
        client.pace.note(client.steps)
        if group == "validation" and isinstance(value := values.get(client.spec.config.searcher.metric), int | float):
            client.has_reported_its_metric = True
            client.look_for_a_plateau()
            self._tell_searcher(client, steps, values, value)

    def _tell_searcher(self, client: AttemptClient, steps: int, values: dict[str, Any], value: float) -> None:
        searcher = client.spec.config.searcher
        if not client.spec.rungs or (client.follows_operations and not searcher.time_metric):
            return
        now = values.get(searcher.unit, steps if searcher.unit == "batches" else None)
        if isinstance(now, int | float):
            # A Core API script trains until it is told to stop, so it needs the last rung's verdict too.
            client.reach_rungs(sum(rung <= now for rung in client.spec.rungs), value, waits=True)
        elif not self._said_no_time:
            self._said_no_time = True
            _log.warning("The searcher counts %s. Report it with each validation, or no trial stops.", searcher.unit)

    def report_progress(self, progress: float) -> None:
        if not 0 <= progress <= 1:
            raise ValueError(f"progress is {progress}. Give the share that is done, from 0 to 1.")
        if self._client:
            self._client.folder.write_share_done(float(progress))

    def report_early_exit(self, reason: EarlyExitReason) -> None:
        if self._client and reason is EarlyExitReason.INVALID_HP:
            self._client.own.write_ending(RankEnding("invalid", "the script reported its hyperparameters as invalid"))

    def set_status(self, status: str) -> None:
        _log.debug("Status: %s", status)

    def set_metadata(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = in_jsons_types(metadata)
        if self._client:
            Metadata(self._client.folder.trial_folder).write(OF_THE_TRIAL, self._metadata or {})

    def get_metadata(self) -> dict[str, Any] | None:
        return Metadata(self._client.folder.trial_folder).read(OF_THE_TRIAL) if self._client else self._metadata

    def get_experiment_best_validation(self) -> float | None:
        return self._client.validations.best() if self._client else None

    def get_tensorboard_path(self) -> Path:
        self._tensorboard.mkdir(parents=True, exist_ok=True)
        return self._tensorboard

    def upload_tensorboard_files(self, selector: Any = None, mangler: Any = None) -> None:
        """Flush the TensorBoard files. Nothing is uploaded, since TensorBoard reads them in place."""
        if self._plots is not None:
            self._plots.flush()

    def close(self) -> None:
        if self._client is not None:
            self._client.finish_pace()
        if self._plots is not None:
            self._plots.close()
