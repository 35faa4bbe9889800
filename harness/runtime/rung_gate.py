"""Tells the searcher when a validation has reached a rung, and learns whether the trial may go on."""

import time
from typing import Any

from harness.attempt.events import RungsReached
from harness.config.length import UNITS
from harness.runtime.attempt import Attempt
from harness.runtime.metrics import reportable
from trial_api import TrialError

_PATIENCE_SECONDS = 10  # without a scheduler to answer, pausing is always safe
_POLL_SECONDS = 0.01


class RungGate:
    def __init__(self, attempt: Attempt, rung_batches: list[int]) -> None:
        self._attempt = attempt
        self._rung_batches = rung_batches
        self._cleared = attempt.spec.rungs_cleared

    def lets_pass(self, batches: int, metrics: dict[str, Any], value: float, is_finished: bool) -> bool:
        attempt, reached = self._attempt, self._rungs_reached(batches, metrics)
        if reached <= self._cleared or batches == 0:
            return True
        attempt.emit(RungsReached(reached, batches, value))
        if is_finished:
            return True
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (verdict := attempt.folder.read_verdict())[0] < reached and time.monotonic() < deadline:
            attempt.pulse.beat()
            time.sleep(_POLL_SECONDS)
        self._cleared = max(verdict[1], self._cleared)
        return reached <= self._cleared

    def _rungs_reached(self, batches: int, metrics: dict[str, Any]) -> int:
        name = self._attempt.spec.config.searcher.time_metric
        if name is None or name in UNITS:
            return sum(rung <= batches for rung in self._rung_batches)
        now = reportable(metrics.get(name))
        if not isinstance(now, int | float):
            raise TrialError(
                f"searcher.time_metric is {name!r}, but validation gives {list(metrics)} and no such number. "
                f"Return it from the evaluation, or count one of {', '.join(UNITS)}."
            )
        return sum(rung <= now for rung in self._attempt.spec.rungs)
