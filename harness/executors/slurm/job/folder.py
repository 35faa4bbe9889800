"""The files of a Slurm job. They lie in the folder of its first attempt, and its later attempts link to them."""

import contextlib
import json
import signal
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, Self

from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.supervision.signals import PAUSE_SIGNALS
from harness.system.files import exists_uncached, replace_durably, sync, uncached, write_once

JOB = "job"
SLURMS_SIGNALS = (*PAUSE_SIGNALS, signal.SIGUSR1)  # the last is the usual warning of a time limit

JobMark = Literal[
    "dismissed",  # the scheduler wants no further attempt
    "closed",  # the job will make none
    "unrequeued",  # the job wants to go on, and Slurm has not yet agreed
]


@dataclass(frozen=True)
class JobRequest:
    python: str
    environment: dict[str, str]
    # For a job inside the user's own allocation, these name the allocation's run and the slots to use.
    allocation: str | None
    slots: list[str]


@dataclass(frozen=True)
class JobFolder:
    path: Path

    @classmethod
    def of(cls, attempt: AttemptFolder) -> Self | None:
        link = attempt.path / JOB
        is_there = link.exists() or exists_uncached(uncached(link).resolve())  # Its target may have been missed too.
        return cls(link.resolve()) if is_there else None

    @property
    def log(self) -> Path:
        """The file for what Slurm and the job itself print. The trial's output is in its attempts' logs."""
        return self.path / "slurm.log"

    def write_request(self, request: JobRequest) -> None:
        replace_durably(self.path / "order.json", json.dumps(asdict(request)))

    def read_request(self) -> JobRequest:
        return JobRequest(**json.loads((self.path / "order.json").read_text()))

    def take(self, job_id: str) -> bool:
        """Return whether that job came first. A submission that seemed to fail may have gone through, making two."""
        return write_once(self.path / "id", job_id) == job_id

    def read_id(self) -> str | None:
        return (self.path / "id").read_text() if exists_uncached(self.path / "id") else None

    def note_pruned(self, checkpoint_uuid: str) -> None:
        """Note a checkpoint before the job deletes it. It is not an event, as another node may be writing events."""
        with (self.path / "pruned").open("a") as file:
            file.write(f"{checkpoint_uuid}\n")
        sync(self.path / "pruned")

    def pruned(self) -> set[str]:
        return set((self.path / "pruned").read_text().split()) if exists_uncached(self.path / "pruned") else set()

    def note_wait(self, cause: str | None) -> None:
        """Note for display why the job does not run, or with None that nothing holds it up."""
        with contextlib.suppress(OSError):
            (self.path / "wait").write_text(cause or "", errors="replace")

    def read_wait(self) -> str | None:
        with contextlib.suppress(OSError):
            return uncached(self.path / "wait").read_text() or None
        return None

    def mark(self, mark: JobMark) -> None:
        (self.path / mark).touch()

    def unmark(self, mark: JobMark) -> None:
        (self.path / mark).unlink(missing_ok=True)

    def has(self, mark: JobMark) -> bool:
        return exists_uncached(self.path / mark)
