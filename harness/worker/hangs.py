"""Tells when a trial's ranks have stopped making progress."""

import faulthandler
import os
import signal
import time
from collections.abc import Sequence
from pathlib import Path

from harness.protocol.supervision.rank_folder import RankFolder
from harness.system.files import stat_uncached

STACK_SIGNAL = signal.SIGUSR2


def answer_with_stacks(folder: RankFolder) -> None:
    folder.path.mkdir(parents=True, exist_ok=True)
    faulthandler.register(STACK_SIGNAL, os.open(folder.stacks, os.O_WRONLY | os.O_CREAT, 0o600), all_threads=True)


class HangDetector:
    """Watches the ranks' heartbeats. One rank's progress is enough, since the others may be waiting for it.

    Saves are watched separately, since training could otherwise go on for days beside a save that never ends.
    """

    def __init__(self, ranks: Sequence[RankFolder], timeout: float, tick: float) -> None:
        self._longest_tick = max(4 * tick, 1)
        self._ranks = ranks
        self._timeout = timeout
        self._seen: dict[str, list[int | None]] = {}
        self._idle: dict[str, float] = {}
        self._checked_at = time.monotonic()

    def what_hangs(self) -> str | None:
        now = time.monotonic()
        elapsed = min(now - self._checked_at, self._longest_tick)  # time spent suspended does not count
        self._checked_at = now
        # Times that NFS has cached will do, and spare its server, until the verdict would rest on them.
        is_decisive = max(self._idle.values(), default=0) + elapsed >= self._timeout
        saving = [_modified_at(rank.saving, is_decisive) for rank in self._ranks]
        beats = [_modified_at(rank.heartbeat, is_decisive) for rank in self._ranks]
        signs = {"A save": saving, "The trial": [*saving, *beats]}
        for subject, times in signs.items():
            is_idle = self._seen.get(subject) == times and (subject != "A save" or any(times))
            self._idle[subject] = self._idle[subject] + elapsed if is_idle else 0
            self._seen[subject] = times
        return next((subject for subject, idle in self._idle.items() if idle >= self._timeout), None)


def _modified_at(file: Path, must_be_fresh: bool) -> int | None:
    try:
        status = stat_uncached(file) if must_be_fresh else file.stat()
    except FileNotFoundError:
        return None
    return status.st_mtime_ns if status else None
