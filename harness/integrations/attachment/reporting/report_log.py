"""An attached loop's reports. They are numbered as a controller's are, so a resume replaces those of a lost attempt."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from harness.config.placeholders import searched_but_not_passed, unread_message
from harness.config.sections.searcher import Searcher
from harness.errors import HarnessError
from harness.integrations.attachment.stages import Stage
from harness.integrations.core.train import in_jsons_types
from harness.protocol.attempt_folder import AttemptFolder, Mark
from harness.protocol.events import Event, MetricsReported, RungsReached
from harness.protocol.log_lines import metrics_line, print_line
from harness.protocol.spec import AttemptSpec
from harness.protocol.verdicts import Verdicts
from harness.training.reporting.plots import Plots


class ReportLog:
    """Records an attached loop's metrics on rank 0, with the reports of one step and group gathered into one."""

    current: ClassVar["ReportLog | None"] = None  # that of the loop which is training in this process

    def __init__(
        self, folder: AttemptFolder, spec: AttemptSpec, stage: Stage, emit: Callable[[Event], None], rank: int
    ) -> None:
        self._folder = folder
        self._spec = spec
        self._emit = emit
        self._is_chief = rank == 0
        self._verdicts = Verdicts(folder, emit, spec.rungs_cleared, on_wait=lambda: None)
        self._pending: dict[str, dict[str, Any]] = {}
        self.owner: Any = None  # the trainer whose metrics these are
        self.plots = Plots(spec.tensorboard)
        self.steps, self.reports, self.best = stage.steps, stage.reports, stage.best
        self.has_validated = stage.has_validated
        self.validated: list[float] = []  # the stage's values of the searcher's metric, if that has a patience
        self.total_steps: int | None = None
        self.epochs: Callable[[], float] = lambda: 0
        self.on_validation: Callable[[bool], None] = lambda may_be_saved: None  # It runs as the script reports one.
        self.is_muted = False  # A resumed script repeats some of what it did before the checkpoint.
        self.wants_checkpoint = self.is_held = False

    def add(self, group: str, metrics: Mapping[str, Any]) -> None:
        if self._is_chief and metrics and not self.is_muted:
            self._pending.setdefault(group, {}).update(values := in_jsons_types(metrics))
            if group == "validation" and (value := self._metric_in(values)) is not None:
                self.on_validation(self._spec.config.checkpoint_policy == "all" or self._is_best(value))

    def _metric_in(self, values: dict[str, Any]) -> float | None:
        searcher = self._spec.config.searcher
        return value if isinstance(value := with_a_loss(values, searcher).get(searcher.metric), int | float) else None

    def _is_best(self, value: float) -> bool:
        score = self._spec.config.searcher.score(value)
        return not math.isnan(score) and (self.best is None or score < self.best)

    def flush(self, may_be_held: bool) -> None:
        """Record what has been gathered. If that reaches a rung and `may_be_held`, wait for the searcher's verdict."""
        searcher = self._spec.config.searcher
        for group in sorted(self._pending):
            values = self._pending.pop(group)
            if group == "validation":
                values = with_a_loss(values, searcher)
            position = {"batches": self.steps, "epochs": int(self.epochs())}
            self._emit(MetricsReported(self.reports, group, self.steps, position | values))
            self.reports += 1
            with contextlib.suppress(OSError):  # The log's disk is full.
                print_line(metrics_line(group, self.steps, self.total_steps, values))
            self.plots.add(group, self.steps, values)
            if group == "validation" and searcher.patience and isinstance(values.get(searcher.metric), int | float):
                self.validated.append(values[searcher.metric])
            if group == "validation" and self.steps:
                self._judge(values, may_be_held)

    def has_plateaued(self) -> bool:
        """Return whether the patience is used up, counting a validation that is yet to be recorded."""
        latest = self._metric_in(self._pending.get("validation", {}))
        return self._spec.config.searcher.has_plateaued(self.validated if latest is None else [*self.validated, latest])

    def _judge(self, values: dict[str, Any], may_be_held: bool) -> None:
        config, self.has_validated = self._spec.config, True
        searcher = config.searcher
        if not isinstance(value := values.get(searcher.metric), int | float):
            self.wants_checkpoint |= config.checkpoint_policy == "all"
            return
        self._check_has_read_its_sample()
        if is_best := self._is_best(value):
            self.best = searcher.score(value)
        self.wants_checkpoint |= config.checkpoint_policy == "all" or (config.checkpoint_policy == "best" and is_best)
        if self._spec.rungs:
            now = rung_position(searcher, {"batches": self.steps, "epochs": self.epochs()} | values)
            reached = RungsReached(sum(rung <= now for rung in self._spec.rungs), self.steps, value)
            self.is_held |= not self._verdicts.lets_pass(reached, waits=may_be_held)

    def _check_has_read_its_sample(self) -> None:
        """Fail now, since the scheduler would learn of it only once the whole trial had been trained in vain."""
        config = self._spec.config
        names = searched_but_not_passed(config.entrypoint, config.hyperparameters)
        if names and config.searcher.is_a_search and not self._folder.was_done(Mark.READS_HYPERPARAMETERS):
            raise HarnessError(unread_message(names))


def rung_position(searcher: Searcher, values: Mapping[str, Any]) -> float:
    """Return how far a validation with these values has come, in the unit of the searcher's rungs."""
    if not isinstance(now := values.get(searcher.unit), int | float):
        raise HarnessError(
            f"The searcher counts {searcher.unit}, and the script's validation has only {', '.join(values)}. "
            "Report that too, or set searcher.time_metric to one of those."
        )
    return now


def with_a_loss(values: dict[str, Any], searcher: Searcher) -> dict[str, Any]:
    """Let a validation's only loss count as `loss` too, if that is asked for outside a search, as with no config."""
    losses = [name for name in values if "loss" in name.lower() and "train" not in name.lower()]
    stands_in = searcher.metric == "loss" and not searcher.compares_samples and len(losses) == 1
    return values | {"loss": values[losses[0]]} if stands_in else values
