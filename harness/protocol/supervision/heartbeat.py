"""A rank's sign of life, and the timing that a rank and its supervisor have to agree on."""

import contextlib
import time
from pathlib import Path

from harness.protocol.spec import AttemptSpec

GRACE_SECONDS = 10  # from one rank's failure until the others are killed, which is time for their shutdown hooks


def seconds_between_looks(spec: AttemptSpec) -> float:
    """Return how long a rank waits between polls. It grows with the ranks, to keep a shared disk's load constant."""
    return min(max(0.05, spec.config.resources.ranks / 200), spec.config.runtime.hang_timeout_seconds / 10)


class Heartbeat:
    """A rank's sign of life. With no file it does nothing."""

    def __init__(self, file: Path | None, seconds_between: float) -> None:
        self._file = file
        self._seconds_between = seconds_between
        self._next = 0.0

    def beat(self) -> None:
        if self._file is not None and (now := time.monotonic()) >= self._next:
            self._next = now + self._seconds_between
            with contextlib.suppress(OSError):
                self._file.touch()

    def stop(self) -> None:
        self._next = 0.0
        if self._file is not None:
            self._file.unlink(missing_ok=True)
