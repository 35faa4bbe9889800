"""Reads trials' logs, across their attempts and as they grow."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.config.secrets import Secrets
from harness.protocol.log_lines import untagged
from harness.records import TrialRecord
from harness.store.store import Store
from harness.text import printable_in_colour

_LONGEST_LINE = 1 << 16  # a progress bar may redraw for days without ending its line


@dataclass(frozen=True)
class LogLine:
    trial_id: int
    attempt: int
    rank: int | None
    text: str


class LogReader:
    def __init__(self, store: Store, trials: Sequence[TrialRecord]) -> None:
        self._store = store
        self.trials = trials
        self._offsets: dict[Path, int] = {}
        self._secrets: dict[int, Secrets] = {}

    def skip_to_end(self) -> None:
        for _, _, path, _ in self._logs():
            self._offsets[path] = path.stat().st_size

    def new_lines(self) -> Iterator[LogLine]:
        for trial, attempt, path, is_growing in self._logs():
            if trial.experiment_id not in self._secrets:
                self._secrets[trial.experiment_id] = self._store.experiment(trial.experiment_id).config.secrets
            with path.open("rb") as file:
                file.seek(self._offsets.get(path, 0))
                while raw := file.readline(_LONGEST_LINE):
                    if is_growing and not raw.endswith(b"\n") and len(raw) < _LONGEST_LINE:
                        break
                    self._offsets[path] = file.tell()
                    # Of a line that was redrawn, only its last state.
                    text = raw.decode(errors="replace").rstrip("\r\n").rpartition("\r")[2]
                    text = printable_in_colour(self._secrets[trial.experiment_id].hide_in_output(text))
                    yield LogLine(trial.id, attempt, untagged(text)[0], text)

    def _logs(self) -> Iterator[tuple[TrialRecord, int, Path, bool]]:
        for trial in self.trials:
            for attempt in self._store.attempts(trial.id):
                path = self._store.home.attempt(trial.experiment_id, trial.id, attempt.number).log
                if path.exists():
                    yield trial, attempt.number, path, attempt.is_running
