"""Copies what the ranks print into the attempt's log, in whole lines that carry their rank."""

import contextlib
import os
import selectors
from collections.abc import Iterable
from typing import TextIO

from harness.protocol.log_lines import LOG_PREFIX, tagged

_LONGEST_LINE = 1 << 15


class LogRelay:
    def __init__(self, log: TextIO, tags_ranks: bool = True) -> None:
        self._log = log
        self._tags_ranks = tags_ranks
        self._selector: selectors.BaseSelector | None = None  # made after any fork
        self._unfinished: dict[int | None, bytes] = {}
        self._first_to_say: dict[str, int | None] = {}

    def follow(self, pipe: int, rank: int | None) -> None:
        """Relay a rank's pipe. A pipe with no rank carries the lines of several, for a subclass to tell apart."""
        self._selector = self._selector or selectors.DefaultSelector()
        self._selector.register(pipe, selectors.EVENT_READ, rank)

    def pump(self, seconds: float) -> bool:
        """Wait up to that long for output, and return whether there was any."""
        assert self._selector is not None
        ready = self._selector.select(seconds)
        for key, _ in ready:
            rank, raw = key.data, os.read(key.fd, 1 << 16)
            if not raw:
                self._selector.unregister(key.fd)
            *lines, rest = (self._unfinished.get(rank, b"") + raw).split(b"\n")
            if rank is not None:
                rest = rest[rest.rfind(b"\r", 0, -1) + 1 :]  # of a line that is redrawn, only its last state
            if rest and (not raw or len(rest) > _LONGEST_LINE):
                lines, rest = [*lines, rest], b""
            self._unfinished[rank] = rest
            self._relay(rank, lines)
        return bool(ready)

    def finish(self) -> None:
        for _ in range(64):  # bounded, since a process that a rank left behind may print on
            if not self.pump(0):
                break
        for rank, rest in self._unfinished.items():
            self._relay(rank, [rest] if rest else [])

    def write(self, rank: int | None, lines: Iterable[str]) -> None:
        with contextlib.suppress(OSError):  # The ranks go on while the log's disk is full.
            self._log.writelines(
                f"{tagged(rank, line) if self._tags_ranks and rank is not None else line}\n" for line in lines
            )
            self._log.flush()

    def _relay(self, rank: int | None, lines: list[bytes]) -> None:
        for raw in lines:
            self.relay_line(rank, raw.decode(errors="replace"))

    def relay_line(self, rank: int | None, line: str) -> None:
        text = line.rstrip("\r").rpartition("\r")[2]
        # Most of our own notices are true of every rank, and are worth reading once.
        if not text.startswith(LOG_PREFIX) or self._first_to_say.setdefault(text, rank) == rank:
            self.write(rank, [text])
