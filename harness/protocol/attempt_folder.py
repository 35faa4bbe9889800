"""The files of one attempt at a trial."""

import contextlib
import os
import urllib.parse
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from harness.executors.slurm.job_folder import JOB, JobFolder
from harness.files import is_there, write_once
from harness.protocol.events import Event, read_events
from harness.protocol.log_lines import notice_lines
from harness.protocol.rank_folder import RankFolder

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
    def begun_saves(self) -> Path:
        """A line with the uuid of each checkpoint that its worker has begun to write."""
        return self.path / "begun-saves"

    @property
    def caught_signals(self) -> Path:
        """A byte for each signal that a script's own handler has taken."""
        return self.path / "caught-signals"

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

    def task(self, number: int) -> RankFolder:
        """For the outcome of a command on one of several nodes."""
        return RankFolder(self.path / "tasks" / str(number))

    @property
    def batch_metrics(self) -> Path:
        """A line for each report of training metrics, with the values that it averages."""
        return self.path / "batch_metrics.jsonl"

    def is_first_to(self, deed: str) -> bool:
        """True for one of the attempt's processes, once."""
        try:
            self._mark_of(deed).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def _mark_of(self, deed: str) -> Path:
        return self.path / f"did-{urllib.parse.quote_plus(deed, errors='replace')[:200]}"

    def request_stop(self) -> None:
        (self.path / "stop").touch()

    def stop_is_requested(self) -> bool:
        return is_there(self.path / "stop")

    # On Slurm, an attempt waits to be claimed, and its processes may outlive it.

    @property
    def job(self) -> JobFolder | None:
        return JobFolder((self.path / JOB).resolve()) if (self.path / JOB).exists() else None

    @property
    def successor(self) -> "AttemptFolder":
        """Where the trial's next attempt is, or will be."""
        return AttemptFolder(self.path.with_name(f"attempt-{int(self.path.name.rpartition('-')[2]) + 1}"))

    @property
    def abort(self) -> Path:
        """Has its processes end at once."""
        return self.path / "abort"

    @property
    def stacks_wanted(self) -> Path:
        return self.path / "stacks-wanted"

    def claim(self) -> bool:
        return self.is_first_to("claim")

    def is_claimed(self) -> bool:
        return is_there(self._mark_of("claim"))

    def note_signal(self) -> None:
        """One that did not come from us."""
        with contextlib.suppress(OSError):
            (self.path / "signalled").touch()
            self.request_stop()

    def was_signalled(self) -> bool:
        return is_there(self.path / "signalled")

    def seal(self) -> None:
        """From now on nothing that it reports counts, and its tasks end themselves."""
        (self.path / "sealing").touch()  # first, so that whoever has not seen this has read no further than the seal
        write_once(self.path / "sealed", str(self.events.stat().st_size if is_there(self.events) else 0))

    def is_sealed(self) -> bool:
        return is_there(self.path / "sealing")

    def read_events(self, offset: int) -> tuple[list[Event], int]:
        """Those that count, from `offset` on, and the offset after them."""
        found = read_events(self.events, offset)
        if found[1] == offset or not self.is_sealed():
            return found
        self.seal()  # in case whoever began it has died
        return read_events(self.events, offset, end=int((self.path / "sealed").read_text()))

    def write_ingested(self, offset: int) -> None:
        """The checkpoints before this offset in the events are the scheduler's to delete, and the others the job's."""
        self._overwrite("ingested", offset)

    def read_ingested(self) -> int:
        return self._number_in("ingested") or 0

    def write_verdict(self, entered: int, cleared: int) -> None:
        """How many of the trial's rungs the searcher has judged, and past how many it may go."""
        if self.read_verdict() != (entered, cleared):
            (draft := self.path / "verdict.partial").write_text(f"{entered} {cleared}")
            draft.rename(self.path / "verdict")

    def read_verdict(self) -> tuple[int, int]:
        try:
            is_there(self.path / "verdict")
            entered, cleared = map(int, (self.path / "verdict").read_text().split())
        except (OSError, ValueError):
            return 0, 0
        return entered, cleared

    def note(self, message: str) -> None:
        with self.log.open("a", errors="replace") as log:
            log.write(f"{notice_lines(message)}\n")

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
