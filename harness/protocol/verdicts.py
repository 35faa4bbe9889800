"""Tells the searcher that a trial has reached a rung, and learns whether it may go on."""

import time
from collections.abc import Callable

from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.events import Event, RungsReached

_PATIENCE_SECONDS = 10  # without a scheduler to answer, pausing is always safe
_POLL_SECONDS = 0.01


class Verdicts:
    def __init__(
        self, folder: AttemptFolder, emit: Callable[[Event], None], cleared: int, on_wait: Callable[[], None]
    ) -> None:
        self._folder = folder
        self._emit = emit
        self._on_wait = on_wait
        self.cleared = cleared

    def lets_pass(self, reached: RungsReached, waits: bool) -> bool:
        if reached.count <= self.cleared:
            return True
        self._emit(reached)
        if not waits:
            return True
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (verdict := self._folder.read_verdict())[0] < reached.count and time.monotonic() < deadline:
            self._on_wait()
            time.sleep(_POLL_SECONDS)
        self.cleared = max(verdict[1], self.cleared)
        return reached.count <= self.cleared
