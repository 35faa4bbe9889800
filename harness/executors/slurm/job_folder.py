"""The files of a Slurm job, which makes one attempt after another. They lie in its first, and the rest link to them."""

import contextlib
import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

from harness.files import is_there, replace_durably, sync, write_once

JOB = "job"

# dismissed: the scheduler wants no further attempt.  closed: the job will make none.
# unrequeued: it wants to go on, and Slurm has not yet agreed.
Mark = Literal["dismissed", "closed", "unrequeued"]


@dataclass(frozen=True)
class JobRequest:
    python: str
    environment: dict[str, str]
    # For a job that is a part of the user's own allocation: which run of that, and which of its slots.
    allocation: str | None
    slots: list[str]


@dataclass(frozen=True)
class JobFolder:
    path: Path

    @property
    def log(self) -> Path:
        """What Slurm and the job itself print. The trial's output is in its attempts' logs."""
        return self.path / "slurm.log"

    def write_order(self, order: JobRequest) -> None:
        self.path.mkdir()
        (self.path / "order.json").touch(0o600)  # the variables may hold credentials
        (self.path / "order.json").write_text(json.dumps(asdict(order)))

    def read_order(self) -> JobRequest:
        return JobRequest(**json.loads((self.path / "order.json").read_text()))

    def forget_variables(self) -> None:
        """Drop the submitter's variables from the order of a job that is over."""
        with contextlib.suppress(OSError):
            order = replace(self.read_order(), environment={})
            replace_durably(self.path / "order.json", json.dumps(asdict(order)))

    def take(self, job_id: str) -> bool:
        """A submission that seemed to fail may have gone through, so two jobs may come for one folder."""
        return write_once(self.path / "id", job_id) == job_id

    def read_id(self) -> str | None:
        return (self.path / "id").read_text() if is_there(self.path / "id") else None

    def note_pruned(self, checkpoint_uuid: str) -> None:
        """Before the job deletes it. Not among the events, to which another machine may be appending."""
        with (self.path / "pruned").open("a") as file:
            file.write(f"{checkpoint_uuid}\n")
        sync(self.path / "pruned")

    def pruned(self) -> set[str]:
        return set((self.path / "pruned").read_text().split()) if is_there(self.path / "pruned") else set()

    def mark(self, mark: Mark) -> None:
        (self.path / mark).touch()

    def unmark(self, mark: Mark) -> None:
        (self.path / mark).unlink(missing_ok=True)

    def has(self, mark: Mark) -> bool:
        return is_there(self.path / mark)
