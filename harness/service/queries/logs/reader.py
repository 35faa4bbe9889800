"""Reads trials' logs, across their attempts and as they grow."""

import collections
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from harness.protocol.log_lines import untagged
from harness.service.queries.logs.splitting import last_state_of, split_forwards, stretches_backwards
from harness.store.store import Store
from harness.system.files import has_appeared
from harness.text import printable_in_colour


@dataclass(frozen=True)
class LogLine:
    trial_id: int
    attempt: int
    rank: int | None
    text: str


class _Log(NamedTuple):
    trial_id: int
    attempt: int
    path: Path
    is_growing: bool


class LogReader:
    """Reads the logs of one trial, or of all the trials that an experiment has or gets, each line once."""

    def __init__(self, store: Store, experiment_id: int, trial_id: int | None = None) -> None:
        self._store = store
        self._experiment_id = experiment_id
        self._trial_id = trial_id
        self._secrets = store.experiment(experiment_id).secrets
        self._offsets: dict[Path, int] = {}

    def skip_to_end(self, unless_within: int = 0) -> bool:
        """Pass over the unread lines if they have more than that many bytes, and return whether they had."""
        ends = {log.path: log.path.stat().st_size for log in self._logs()}
        if is_behind := sum(end - self._offsets.get(path, 0) for path, end in ends.items()) > unless_within:
            self._offsets = ends
        return is_behind

    def new_lines(self) -> Iterator[LogLine]:
        for log in self._logs():
            with log.path.open("rb") as file:
                yield from self._lines_between(log, file, self._offsets.get(log.path, 0), _size_of(file))

    def last_lines(self, count: int, is_wanted: Callable[[LogLine], bool]) -> list[LogLine]:
        """Return the last wanted lines, reading the logs from their ends. `new_lines` then goes on after them."""
        found: collections.deque[LogLine] = collections.deque()
        for log in reversed(list(self._logs())):
            with log.path.open("rb") as file:
                # The end of a growing log is read in any case, to find where its unfinished line begins.
                if len(found) == count and not log.is_growing:
                    self._offsets[log.path] = _size_of(file)
                    continue
                for start, end in stretches_backwards(file, _size_of(file)):
                    wanted = filter(is_wanted, self._lines_between(log, file, start, end))
                    found.extendleft(reversed(collections.deque(wanted, maxlen=count - len(found))))
                    if len(found) == count:
                        break
        return list(found)

    def _lines_between(self, log: _Log, file: BinaryIO, start: int, end: int) -> Iterator[LogLine]:
        """Yield the lines between two offsets, and note the furthest offset that has been read up to."""
        furthest = self._offsets[log.path] = max(start, self._offsets.get(log.path, 0))
        for offset, raw in split_forwards(file, start, end, log.is_growing):
            self._offsets[log.path] = max(offset + len(raw), furthest)
            text = printable_in_colour(self._secrets.hide_in_output(last_state_of(raw)))
            yield LogLine(log.trial_id, log.attempt, untagged(text)[0], text)

    def _logs(self) -> Iterator[_Log]:
        store = self._store
        trial_ids = [self._trial_id] if self._trial_id else [each.id for each in store.trials(self._experiment_id)]
        for trial_id in trial_ids:
            for attempt in store.attempts(trial_id):
                path = store.home.attempt(self._experiment_id, trial_id, attempt.number).log
                if has_appeared(path):
                    yield _Log(trial_id, attempt.number, path, attempt.is_running)


def _size_of(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size
