"""What a worker tells the scheduler: JSON lines, appended to a file that outlives both."""

import dataclasses
import json
import os
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from harness.files import sync, write_all


@dataclass(frozen=True)
class Started:
    """The trial is built and restored. Whatever earlier attempts reported past this point is superseded."""

    checkpoint_uuid: str | None
    batches: int
    reports: int  # how many reports of metrics came before this point
    total_batches: int
    epoch_length: int | None


@dataclass(frozen=True)
class MetricsReported:
    number: int
    group: Literal["training", "validation"]
    batches: int
    metrics: dict[str, Any]


@dataclass(frozen=True)
class ScriptReported:
    """Through the Core API, by a script that keeps its own position."""

    group: str
    batches: int
    metrics: dict[str, Any]
    is_first: bool  # of its group in this attempt, so it supersedes what earlier ones reported from this batch on


BY_SCRIPT = "script"  # the reason for a checkpoint whose files are a script's own


@dataclass(frozen=True)
class CheckpointSaved:
    uuid: str
    batches: int
    size: int
    reason: str


@dataclass(frozen=True)
class CheckpointDropped:
    uuid: str
    is_damaged: bool  # or else the script has deleted it


@dataclass(frozen=True)
class UploadBegun:
    """Until it is also saved, what an object store has under this name is a leftover."""

    uuid: str


@dataclass(frozen=True)
class RungsReached:
    count: int  # all that the trial has reached, at this validation or before
    batches: int
    metric: float


# "failed" may go better next time; "broken" can only repeat. "held" is a script's pause at a rung, saved or not.
Outcome = Literal["completed", "paused", "held", "invalid", "failed", "broken"]


@dataclass(frozen=True)
class Ended:
    outcome: Outcome
    message: str | None = None


Event = (
    Started
    | MetricsReported
    | ScriptReported
    | CheckpointSaved
    | CheckpointDropped
    | UploadBegun
    | RungsReached
    | Ended
)

_KINDS: dict[str, type[Event]] = {
    "started": Started,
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
        line = json.dumps({"event": _NAMES[type(event)], **dataclasses.asdict(event)}) + "\n"
        with self._lock:
            write_all(self._descriptor, line.encode())
        # Metrics need to be on disk only once a checkpoint after them is.
        if not isinstance(event, MetricsReported | ScriptReported):
            os.fsync(self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)


def read_events(path: Path, offset: int, end: int | None = None) -> tuple[list[Event], int]:
    """The whole lines from `offset` on, and the offset after them."""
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
        events.append(_KINDS[fields.pop("event")](**fields))
    return events, offset + len(whole)
