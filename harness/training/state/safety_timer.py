"""When the next safety checkpoint is due."""

import contextlib
import math
import time
from collections.abc import Iterator

from harness.protocol.spec import AttemptSpec

_SHORTEST_SECONDS = 120
_TRAIN_TO_SAVE_RATIO = 100  # so that safety checkpoints take under 1% of the time
_RATIO_AFTER_A_FAILURE = 10
_SLOWDOWN_WHILE_WRITING = 0.1


class SafetyTimer:
    def __init__(self, spec: AttemptSpec) -> None:
        self._spec = spec
        self._began_at = self._saved_at = time.monotonic()
        self._seconds_stopped = 0.0

    def seconds_until_due(self, seconds_writing: float = 0) -> float:
        """Return the time left, given how long the last save went on in the background."""
        cost = self._seconds_stopped + _SLOWDOWN_WHILE_WRITING * seconds_writing
        automatic = max(cost * _TRAIN_TO_SAVE_RATIO, _SHORTEST_SECONDS)
        period = self._spec.config.runtime.safety_checkpoint_seconds or automatic
        state = self._spec.restart_state
        if state.failures or state.outages:
            # What ended the last attempt may come again soon. So the period starts short, and doubles with each save.
            period = min(period, max(self._saved_at - self._began_at, cost * _RATIO_AFTER_A_FAILURE, 1))
        return self._saved_at + self._seconds_stopped + period - time.monotonic()

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Wrap the part of a save for which training stops."""
        self._saved_at = began = time.monotonic()
        yield
        self._seconds_stopped = time.monotonic() - began

    def hasten(self) -> None:
        self._saved_at = -math.inf
