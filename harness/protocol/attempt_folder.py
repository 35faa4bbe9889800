"""The files of one attempt at a trial."""

import contextlib
import enum
import os
import urllib.parse
from dataclasses import dataclass
from pathlib import Path
from typing import Self, get_args

from harness.protocol.events import CheckpointSaved, Event, Outcome, read_events
from harness.protocol.log_lines import notice_lines, on_a_new_line
from harness.protocol.supervision.rank_folder import RankFolder
from harness.system.files import exists_uncached, has_appeared, replace_durably, stat_uncached, uncached, write_once

ATTEMPT_VARIABLE = "HARNESS_ATTEMPT"
_MILLION = 1_000_000


class Mark(enum.StrEnum):
    """What a script and its worker tell each other in an attempt."""

    STOPS_ITSELF = "stop by itself"  # It looks for the request to pause, and saves.
    READS_HYPERPARAMETERS = "read hyperparameters"
    ATTACHED = "attach"  # It trains through a trainer that the harness has attached to, or through `harness.Loop`.
    TRAINS_AGAIN = "train again"  # It has begun a second stage.
    FINISHED = "finish training"
    PLATEAUED = "reach a plateau"  # It keeps its own position, and its next stop is the trial's end.
    LEAVES = "leave"  # It has noted how the attempt ends, and waits until the rest of its command is signalled.
    TERMINATED = "terminate on node"  # The worker's answer to that, followed by its node's number.


@dataclass(frozen=True)
class AttemptFolder:
    path: Path

    @classmethod
    def of_this_process(cls) -> Self | None:
        path = os.environ.get(ATTEMPT_VARIABLE)
        return cls(Path(path)) if path and has_appeared(Path(path, "spec.json")) else None

    @classmethod
    def in_trial(cls, trial_folder: Path, number: int) -> Self:
        return cls(trial_folder / f"attempt-{number}")

    @property
    def number(self) -> int:
        return int(self.path.name.removeprefix("attempt-"))

    @property
    def trial_folder(self) -> Path:
        return self.path.parent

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
        """The lock that the worker holds for as long as it lives."""
        return self.path / "worker.lock"

    @property
    def begun_saves(self) -> Path:
        """The file with a line for the uuid of each checkpoint that the worker has begun to write."""
        return self.path / "begun-saves"

    def note_begun_save(self, uuid: str) -> None:
        """The list only serves to clear up after a kill, so a failure to write it is ignored."""
        with contextlib.suppress(OSError), self.begun_saves.open("a") as begun:
            print(uuid, file=begun)

    def note_outcome(self, outcome: Outcome) -> None:
        """Keep the outcome that counted. A killed worker has reported none, and the database may be lost."""
        with contextlib.suppress(OSError):
            (self.path / "outcome").write_text(outcome)

    def noted_outcome(self) -> Outcome | None:
        file = self.path / "outcome"
        return next((each for each in get_args(Outcome) if file.exists() and file.read_text() == each), None)

    @property
    def caught_signals(self) -> Path:
        """The file with a byte for each signal that a script's own handler has taken."""
        return self.path / "caught-signals"

    @property
    def rendezvous(self) -> Path:
        """The file through which the ranks find each other."""
        return self.path / "rendezvous"

    def pythons(self, node: int) -> Path:
        """Return the folder with a command's `python` and `python3`."""
        return self.path / f"bin-{node}"

    def rank(self, rank: int) -> RankFolder:
        return RankFolder(self.path / "ranks" / str(rank))

    @property
    def launcher(self) -> RankFolder:
        """The folder for the outcome of the ranks that a command has launched."""
        return RankFolder(self.path / "launcher")

    def task(self, number: int) -> RankFolder:
        """Return the folder for the outcome of a command on one of several nodes."""
        return RankFolder(self.path / "tasks" / str(number))

    @property
    def batch_metrics(self) -> Path:
        """The file with a line for each report of training metrics, which has the values that it averages."""
        return self.path / "batch_metrics.jsonl"

    @property
    def pace(self) -> Path:
        return self.path / "pace.jsonl"

    def resources(self, task: int) -> Path:
        """Return the file with samples of what the worker, or one of a cluster's tasks, uses."""
        return self.path / f"resources-{task}.jsonl"

    def resource_samples(self) -> list[Path]:
        return sorted(self.path.glob("resources-*.jsonl"))

    def is_first_to(self, deed: str) -> bool:
        """Return True to only one of the attempt's processes, and only once."""
        try:
            self._mark_of(deed).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def was_done(self, deed: str) -> bool:
        return exists_uncached(self._mark_of(deed))

    def mark(self, mark: Mark) -> None:
        self.is_first_to(mark)

    def _mark_of(self, deed: str) -> Path:
        return self.path / f"did-{urllib.parse.quote_plus(deed, errors='replace')[:200]}"

    def request_stop(self) -> None:
        (self.path / "stop").touch()

    def stop_is_requested(self) -> bool:
        return exists_uncached(self.path / "stop")

    @property
    def abort(self) -> Path:
        """The file that tells the attempt's processes to end at once."""
        return self.path / "abort"

    def fence(self) -> None:
        """Record the event file's length, so that readers ignore whatever a process presumed dead appends later.

        The files keep their names from release 0.1.0, whose workers may still be running.
        """
        (self.path / "sealing").touch()  # This comes first, so a reader that does not see it is still within the fence.
        status = stat_uncached(self.events)
        write_once(self.path / "sealed", str(status.st_size if status else 0))

    def is_fenced(self) -> bool:
        return exists_uncached(self.path / "sealing")

    def read_events(self, offset: int) -> tuple[list[Event], int]:
        """Return the events that count from `offset` on, and the offset after them."""
        found = read_events(self.events, offset)
        if found[1] == offset or not self.is_fenced():
            return found
        self.fence()  # in case whoever began it has died
        return read_events(self.events, offset, end=int((self.path / "sealed").read_text()))

    def has_announced(self, uuid: str) -> bool:
        """Return whether this attempt saved that checkpoint. Only its event commits a save."""
        return any(isinstance(event, CheckpointSaved) and event.uuid == uuid for event in self.read_events(0)[0])

    def write_verdict(self, entered: int, cleared: int) -> None:
        """Tell the worker how many of its rungs the searcher has seen, and how many of them it may go past."""
        if self.read_verdict() != (entered, cleared):
            replace_durably(self.path / "verdict", f"{entered} {cleared}")

    def read_verdict(self) -> tuple[int, int]:
        try:
            entered, cleared = map(int, uncached(self.path / "verdict").read_text().split())
        except (OSError, ValueError):
            return 0, 0
        return entered, cleared

    def note(self, message: str) -> None:
        with self.log.open("a", errors="replace") as log:
            log.write(f"{on_a_new_line(notice_lines(message), self.log)}\n")

    def note_outage(self, cause: str | None) -> None:
        """Note why the storage is being waited for, or with None that it no longer is."""
        with contextlib.suppress(OSError):
            if cause is None:
                (self.path / "outage").unlink()
            else:
                replace_durably(self.path / "outage", cause.encode(errors="replace"))

    def read_outage(self) -> str | None:
        try:
            return uncached(self.path / "outage").read_text()
        except OSError:
            return None

    def write_progress(self, batches: int) -> None:
        """Note the position for display. It is overwritten in place, and kept out of the events."""
        self.write_number("progress", batches)

    def read_progress(self) -> int | None:
        return self.read_number("progress")

    def write_share_done(self, share: float) -> None:
        """Note the progress of a script, which alone knows its length."""
        self.write_number("share", round(share * _MILLION))

    def read_share_done(self) -> float:
        return (self.read_number("share") or 0) / _MILLION

    def write_number(self, name: str, number: int) -> None:
        with contextlib.suppress(OSError):
            descriptor = os.open(self.path / name, os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                os.write(descriptor, b"%020d" % number)
            finally:
                os.close(descriptor)

    def read_number(self, name: str) -> int | None:
        try:
            return int((self.path / name).read_bytes()) if has_appeared(self.path / name) else None
        except (OSError, ValueError):
            return None
