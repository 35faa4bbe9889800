"""Copies what the ranks print into the attempt's log, in whole lines that carry their rank."""

import os
import selectors
import sys

from harness.attempt.log_lines import LOG_PREFIX, tagged

_LONGEST_LINE = 1 << 15


class LogRelay:
    def __init__(self, pipes: list[int]) -> None:
        self._selector = selectors.DefaultSelector()
        for rank, pipe in enumerate(pipes):
            self._selector.register(pipe, selectors.EVENT_READ, rank)
        self._unfinished = [b""] * len(pipes)
        self._first_to_say: dict[str, int] = {}

    def pump(self, seconds: float) -> bool:
        """Waits up to that long for output, and returns whether there was any."""
        ready = self._selector.select(seconds)
        for key, _ in ready:
            rank, raw = key.data, os.read(key.fd, 1 << 16)
            if not raw:
                self._selector.unregister(key.fd)
            *lines, rest = (self._unfinished[rank] + raw).split(b"\n")
            rest = rest[rest.rfind(b"\r", 0, -1) + 1 :]  # of a line that is redrawn, only its last state
            if rest and (not raw or len(rest) > _LONGEST_LINE):
                lines, rest = [*lines, rest], b""
            self._unfinished[rank] = rest
            self._write(rank, lines)
        return bool(ready)

    def finish(self) -> None:
        for _ in range(64):  # bounded, since a process that a rank left behind may print on
            if not self.pump(0):
                break
        for rank, rest in enumerate(self._unfinished):
            self._write(rank, [rest] if rest else [])

    def _write(self, rank: int, lines: list[bytes]) -> None:
        texts = [line.decode(errors="replace").rstrip("\r").rpartition("\r")[2] for line in lines]
        # Most of our own notices are true of every rank, and are worth reading once.
        news = [t for t in texts if not t.startswith(LOG_PREFIX) or self._first_to_say.setdefault(t, rank) == rank]
        sys.stderr.write("".join(f"{tagged(rank, text)}\n" for text in news))
        sys.stderr.flush()
