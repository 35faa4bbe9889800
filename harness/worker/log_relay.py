"""Copies what the ranks print into the attempt's log, in whole lines that carry their rank."""

import os
import re
import selectors
from collections.abc import Iterable
from typing import TextIO

from harness.protocol.log_lines import LOG_PREFIX, tagged

_LONGEST_LINE = 1 << 15
_SRUNS_LABEL = re.compile(r" *(\d+): ?(.*)", re.DOTALL)
_LOST_TASKS = re.compile(r"srun: error: \S+: tasks? ([\d,-]+): (.+)")
_NO_NEWS = re.compile(
    r"srun: (got SIGCONT|forcing job term|.* lacks support for cpu binding)|.*\[c10d\] The hostname of"
)


class LogRelay:
    def __init__(self, log: TextIO, tags_ranks: bool = True) -> None:
        self._log = log
        self._tags_ranks = tags_ranks
        self._selector: selectors.BaseSelector | None = None  # made after any fork
        self._unfinished: dict[int | None, bytes] = {}
        self._first_to_say: dict[str, int | None] = {}
        self.lost_tasks: dict[int, str] = {}  # with what srun said of each

    def follow(self, pipe: int, rank: int | None) -> None:
        """With no rank, the pipe is srun's, which labels each line with its task."""
        self._selector = self._selector or selectors.DefaultSelector()
        self._selector.register(pipe, selectors.EVENT_READ, rank)

    def pump(self, seconds: float) -> bool:
        """Waits up to that long for output, and returns whether there was any."""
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
        self._log.writelines(
            f"{tagged(rank, line) if self._tags_ranks and rank is not None else line}\n" for line in lines
        )
        self._log.flush()

    def _relay(self, source: int | None, lines: list[bytes]) -> None:
        for line in (raw.decode(errors="replace") for raw in lines):
            label = _SRUNS_LABEL.fullmatch(line) if source is None else None
            rank, text = (int(label[1]), label[2]) if label else (source, line)
            text = text.rstrip("\r").rpartition("\r")[2]
            if source is None and _NO_NEWS.match(text):
                continue
            if rank is None and (lost := _LOST_TASKS.match(text)):
                for first, last in re.findall(r"(\d+)(?:-(\d+))?", lost[1]):
                    self.lost_tasks |= dict.fromkeys(range(int(first), int(last or first) + 1), lost[2])
            # Most of our own notices are true of every rank, and are worth reading once.
            if not text.startswith(LOG_PREFIX) or self._first_to_say.setdefault(text, rank) == rank:
                self.write(rank, [text])
