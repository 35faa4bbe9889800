"""Reads trials' logs, across their attempts and as they grow."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness.files import has_appeared
from harness.protocol.log_lines import untagged
from harness.store.store import Store
from harness.text import printable_in_colour

LONGEST_LINE = 1 << 16  # a progress bar may redraw for days without ending its line
BETWEEN_WORDS = re.compile(rb'[\s",]+')  # A longer line is cut there, since half a secret would not be recognized.


def last_state_of(raw: bytes) -> str:
    """Return a line as a terminal would be left showing it, if it has been redrawn."""
    return raw.decode(errors="replace").rstrip("\r\n").rpartition("\r")[2]


@dataclass(frozen=True)
class LogLine:
    trial_id: int
    attempt: int
    rank: int | None
    text: str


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
        ends = {path: path.stat().st_size for _, _, path, _ in self._logs()}
        if is_behind := sum(end - self._offsets.get(path, 0) for path, end in ends.items()) > unless_within:
            self._offsets = ends
        return is_behind

    def new_lines(self) -> Iterator[LogLine]:
        for trial_id, attempt, path, is_growing in self._logs():
            with path.open("rb") as file:
                file.seek(self._offsets.get(path, 0))
                while raw := file.readline(LONGEST_LINE):
                    if is_growing and not raw.endswith(b"\n") and len(raw) < LONGEST_LINE:
                        break
                    if len(raw) == LONGEST_LINE and (breaks := list(BETWEEN_WORDS.finditer(raw))):
                        file.seek(breaks[-1].end() - len(raw), os.SEEK_CUR)
                        raw = raw[: breaks[-1].end()]
                    self._offsets[path] = file.tell()
                    text = printable_in_colour(self._secrets.hide_in_output(last_state_of(raw)))
                    yield LogLine(trial_id, attempt, untagged(text)[0], text)

    def _logs(self) -> Iterator[tuple[int, int, Path, bool]]:
        store = self._store
        trial_ids = [self._trial_id] if self._trial_id else [each.id for each in store.trials(self._experiment_id)]
        for trial_id in trial_ids:
            for attempt in store.attempts(trial_id):
                path = store.home.attempt(self._experiment_id, trial_id, attempt.number).log
                if has_appeared(path):
                    yield trial_id, attempt.number, path, attempt.is_running
