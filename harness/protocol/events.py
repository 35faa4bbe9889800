"""What a worker tells the scheduler: JSON lines, appended to a file that outlives both."""

import functools
import json
import os
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter

from harness.protocol.faults import Fault
from harness.protocol.side_files.resumes import Resume
from harness.protocol.version import UNVERSIONED, VERSION, check_is_readable
from harness.system.disks import OUT_OF_SPACE
from harness.system.files import has_appeared, sync

_SECONDS_BETWEEN_TRIES = 0.5


@dataclass(frozen=True)
class Event:
    # The writer sets it, in seconds since the epoch. It is no part of a trial's exact history.
    time: float | None = field(default=None, kw_only=True, compare=False)


@dataclass(frozen=True)
class Started(Event):
    """The trial is built and restored. Whatever earlier attempts reported past this point is superseded."""

    checkpoint_uuid: str | None
    batches: int
    reports: int  # how many reports of metrics came before this point
    total_batches: int | None  # A script's loop may not know.
    epoch_length: int | None


@dataclass(frozen=True)
class Replanned(Event):
    """An epoch has another length than the one before it, so a length in epochs is another number of batches."""

    total_batches: int | None
    epoch_length: int | None


@dataclass(frozen=True)
class ResumeChecked(Event):
    """A resume has compared itself with earlier attempts. The attempt's last such event counts."""

    resume: Resume


@dataclass(frozen=True)
class NondeterminismFound(Event):
    """The trial may not repeat bit for bit. The attempt's last such event counts."""

    cause: str  # why the trial's kernels may not repeat


@dataclass(frozen=True)
class MetricsReported(Event):
    number: int
    group: str
    batches: int
    metrics: dict[str, Any]


@dataclass(frozen=True)
class ScriptReported(Event):
    """A script that keeps its own position has reported metrics through the Core API."""

    group: str
    batches: int
    metrics: dict[str, Any]
    is_first: bool  # A group's first report in an attempt supersedes earlier attempts' reports from this batch on.


SCORES = "scores"  # the group of the one report that `harness evaluate` waits for
BY_SCRIPT = "script"  # the reason for a checkpoint whose files are a script's own
POSITION_KEYS = ("batches", "epochs")  # A report has these beside its metrics.


@dataclass(frozen=True)
class CheckpointSaved(Event):
    uuid: str
    batches: int
    size: int
    reason: str
    takes_validation: bool = True  # It is false if the weights have changed since the validation of that batch.


@dataclass(frozen=True)
class CheckpointDropped(Event):
    uuid: str
    is_damaged: bool  # If it is false, the checkpoint was deleted on purpose.


@dataclass(frozen=True)
class UploadBegun(Event):
    """Whatever an object store has under this uuid is a leftover, until the checkpoint is announced as saved."""

    uuid: str


@dataclass(frozen=True)
class RungsReached(Event):
    count: int  # This counts every rung that the trial has reached, at this validation or before.
    batches: int
    metric: float


# "failed" may go better next time; "broken" can only repeat. "held" is a script's pause at a rung, saved or not.
Outcome = Literal["completed", "paused", "held", "invalid", "failed", "broken"]
FAILURES = ("failed", "broken")


@dataclass(frozen=True)
class Ended(Event):
    outcome: Outcome
    message: str | None = None
    fault: Fault | None = None

    @property
    def has_failed(self) -> bool:
        return self.outcome in FAILURES

    def during(self, outage: str | None) -> "Ended":
        """Put a crash down to the outage, if there is one. A failed write can surface as an error of any kind."""
        is_a_crash = self.has_failed and (self.fault is None or self.fault.kind == "exception")
        if outage is None or not is_a_crash:
            return self
        return Ended("failed", f"{outage} That is taken for the cause of this: {self.message}", Fault("outage"))


_KINDS: dict[str, type[Event]] = {
    "started": Started,
    "replanned": Replanned,
    "resume": ResumeChecked,
    "nondeterminism": NondeterminismFound,
    "metrics": MetricsReported,
    "script": ScriptReported,
    "checkpoint": CheckpointSaved,
    "dropped": CheckpointDropped,
    "upload": UploadBegun,
    "rungs": RungsReached,
    "ended": Ended,
}
_NAMES = {kind: name for name, kind in _KINDS.items()}


class EventWriter:
    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._lock = threading.Lock()  # the checkpoint writer reports from its own thread
        for folder in list(path.absolute().parents)[:2]:
            sync(folder)

    def emit(self, event: Event) -> None:
        fields = {"event": _NAMES[type(event)], "version": VERSION, **vars(event), "time": time.time()}
        with self._lock:
            self._append(f"{json.dumps(fields, default=vars)}\n".encode())
        # Metrics need to be on disk only once a checkpoint after them is.
        if not isinstance(event, MetricsReported | ScriptReported):
            os.fsync(self._descriptor)

    def _append(self, line: bytes) -> None:
        """Wait for room if the disk is full. Giving up in mid-line would cost the next event too."""
        while line:
            try:
                line = line[os.write(self._descriptor, line) :]
            except OSError as error:
                if error.errno not in OUT_OF_SPACE:
                    raise
                time.sleep(_SECONDS_BETWEEN_TRIES)

    def close(self) -> None:
        os.close(self._descriptor)


def read_events(path: Path, offset: int, end: int | None = None) -> tuple[list[Event], int]:
    """Return the events of the whole lines from `offset` on, and the offset after them."""
    if not has_appeared(path):
        return [], offset
    try:
        with path.open("rb") as file:
            file.seek(offset)
            raw = file.read(-1 if end is None else max(end - offset, 0))
    except FileNotFoundError:
        return [], offset
    whole = raw[: raw.rfind(b"\n") + 1]
    events = []
    for line in whole.splitlines():
        try:
            fields = json.loads(line)
        except ValueError:
            continue  # torn by a power cut or a full disk
        check_is_readable(fields.get("version", UNVERSIONED), path)
        events.append(_parser(fields["event"]).validate_python(fields))
    return events, offset + len(whole)


@functools.cache
def _parser(name: str) -> TypeAdapter[Event]:
    return TypeAdapter(_KINDS[name])
