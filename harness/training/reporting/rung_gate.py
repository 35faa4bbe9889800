"""Tells which rungs a validation has reached, and whether the trial may go on."""

from typing import Any

from harness.config.sections.length import UNITS
from harness.protocol.events import RungsReached
from harness.protocol.verdicts import Verdicts
from harness.training.metrics import reportable
from harness.training.reporting.attempt import Attempt
from trial_api import TrialError


class RungGate:
    def __init__(self, attempt: Attempt, rung_batches: list[int]) -> None:
        self._spec = attempt.spec
        self._rung_batches = rung_batches
        self._verdicts = Verdicts(attempt.folder, attempt.emit, attempt.spec.rungs_cleared, attempt.heartbeat.beat)

    def lets_pass(self, batches: int, metrics: dict[str, Any], value: float, is_finished: bool) -> bool:
        reached = RungsReached(self._rungs_reached(batches, metrics), batches, value)
        return batches == 0 or self._verdicts.lets_pass(reached, waits=not is_finished)

    def _rungs_reached(self, batches: int, metrics: dict[str, Any]) -> int:
        name = self._spec.config.searcher.unit
        if name in UNITS:
            return sum(rung <= batches for rung in self._rung_batches)
        now = reportable(metrics.get(name))
        if not isinstance(now, int | float):
            raise TrialError(
                f"searcher.time_metric is {name!r}, but validation gives {list(metrics)} and no such number. "
                f"Return it from the evaluation, or count one of {', '.join(UNITS)}."
            )
        return sum(rung <= now for rung in self._spec.rungs)
