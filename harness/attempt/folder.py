"""The files of one attempt at a trial."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from harness.attempt.log_lines import LOG_PREFIX
from harness.attempt.rank_folder import RankFolder

ATTEMPT_VARIABLE = "HARNESS_ATTEMPT"
_MILLION = 1_000_000


@dataclass(frozen=True)
class AttemptFolder:
    path: Path

    @classmethod
    def of_this_process(cls) -> Self | None:
        path = os.environ.get(ATTEMPT_VARIABLE)
        return cls(Path(path)) if path and Path(path, "spec.json").exists() else None

    @property
    def spec(self) -> Path:
        return self.path / "spec.json"

    @property
    def events(self) -> Path:
        return self.path / "events.jsonl"

    @property
    def log(self) -> Path:
        return self.path / "log.txt"

    @property
    def trace(self) -> Path:
        return self.path / "trace.jsonl"

    @property
    def lock(self) -> Path:
        """Held by the worker for as long as it lives."""
        return self.path / "worker.lock"

    @property
    def rendezvous(self) -> Path:
        """Where the ranks find each other."""
        return self.path / "rendezvous"

    def rank(self, rank: int) -> RankFolder:
        return RankFolder(self.path / "ranks" / str(rank))

    @property
    def launcher(self) -> RankFolder:
        """For the verdict on the ranks that a command has launched."""
        return RankFolder(self.path / "launcher")

    @property
    def batch_metrics(self) -> Path:
        """A line for each report of training metrics, with the values that it averages."""
        return self.path / "batch_metrics.jsonl"

    def is_first_to(self, deed: str) -> bool:
        """True for one of the attempt's processes, once."""
        try:
            (self.path / f"did-{deed.encode().hex()[:200]}").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def request_stop(self) -> None:
        (self.path / "stop").touch()

    def stop_is_requested(self) -> bool:
        return (self.path / "stop").exists()

    def write_verdict(self, entered: int, cleared: int) -> None:
        """How many of the trial's rungs the searcher has judged, and past how many it may go."""
        if self.read_verdict() != (entered, cleared):
            (draft := self.path / "verdict.partial").write_text(f"{entered} {cleared}")
            draft.rename(self.path / "verdict")

    def read_verdict(self) -> tuple[int, int]:
        try:
            entered, cleared = map(int, (self.path / "verdict").read_text().split())
        except (OSError, ValueError):
            return 0, 0
        return entered, cleared

    def note(self, message: str) -> None:
        with self.log.open("a", errors="replace") as log:
            log.write(f"{LOG_PREFIX}{message}\n")

    def write_progress(self, batches: int) -> None:
        """For display only, so it is overwritten in place and kept out of the events."""
        self._overwrite("progress", batches)

    def read_progress(self) -> int | None:
        return self._number_in("progress")

    def write_share_done(self, share: float) -> None:
        """For a script, whose length only it knows."""
        self._overwrite("share", round(share * _MILLION))

    def read_share_done(self) -> float:
        return (self._number_in("share") or 0) / _MILLION

    def _overwrite(self, name: str, number: int) -> None:
        with contextlib.suppress(OSError):
            descriptor = os.open(self.path / name, os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                os.write(descriptor, b"%020d" % number)
            finally:
                os.close(descriptor)

    def _number_in(self, name: str) -> int | None:
        try:
            return int((self.path / name).read_bytes())
        except (OSError, ValueError):
            return None
