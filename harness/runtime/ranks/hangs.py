"""Tells when a trial's ranks have stopped getting anywhere."""

import contextlib
import faulthandler
import os
import signal
import time
from collections.abc import Sequence
from pathlib import Path

from harness.attempt.rank_folder import RankFolder

_SECONDS_BETWEEN_BEATS = 0.1
STACK_SIGNAL = signal.SIGUSR2


def answer_with_stacks(folder: RankFolder) -> None:
    folder.path.mkdir(parents=True, exist_ok=True)
    faulthandler.register(STACK_SIGNAL, os.open(folder.stacks, os.O_WRONLY | os.O_CREAT, 0o600), all_threads=True)


class Pulse:
    """A rank's sign of life. With no file it does nothing."""

    def __init__(self, file: Path | None) -> None:
        self._file = file
        self._next = 0.0

    def beat(self) -> None:
        if self._file is not None and (now := time.monotonic()) >= self._next:
            self._next = now + _SECONDS_BETWEEN_BEATS
            with contextlib.suppress(OSError):
                self._file.touch()

    def stop(self) -> None:
        self._next = 0.0
        if self._file is not None:
            self._file.unlink(missing_ok=True)


class HangDetector:
    """One rank's progress is enough, since the others may be waiting for it.

    A save is watched by itself too: training would otherwise go on for days beside one that never ends.
    """

    def __init__(self, ranks: Sequence[RankFolder], timeout: float) -> None:
        self._ranks = ranks
        self._timeout = timeout
        self._seen: dict[str, list[int | None]] = {}
        self._idle: dict[str, float] = {}
        self._checked_at = time.monotonic()

    def what_hangs(self) -> str | None:
        now = time.monotonic()
        elapsed, self._checked_at = min(now - self._checked_at, 1), now  # time spent suspended does not count
        saving = [_touched(rank.saving) for rank in self._ranks]
        signs = {"A save": saving, "The trial": [*saving, *(_touched(rank.pulse) for rank in self._ranks)]}
        for subject, times in signs.items():
            is_idle = self._seen.get(subject) == times and (subject != "A save" or any(times))
            self._seen[subject], self._idle[subject] = times, self._idle[subject] + elapsed if is_idle else 0
        return next((subject for subject, idle in self._idle.items() if idle >= self._timeout), None)


def _touched(file: Path) -> int | None:
    try:
        return file.stat().st_mtime_ns
    except FileNotFoundError:
        return None
