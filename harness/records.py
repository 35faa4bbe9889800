"""The rows of each table."""

import enum
from dataclasses import dataclass
from typing import Any, ClassVar

from harness.config.experiment import ExperimentConfig
from harness.protocol.events import Outcome
from harness.protocol.initial_checkpoint import InitialCheckpoint
from harness.service.submit.environment import Launch


class State(enum.StrEnum):
    """Of an experiment. A trial is only ever ACTIVE or in one of the states that end it."""

    ACTIVE = "ACTIVE"
    STOPPING_PAUSED = "STOPPING_PAUSED"
    STOPPING_CANCELED = "STOPPING_CANCELED"
    STOPPING_KILLED = "STOPPING_KILLED"
    PAUSED = "PAUSED"
    COMPLETED = "COMPLETED"
    CANCELED = "CANCELED"
    ERROR = "ERROR"
    DELETING = "DELETING"


BUSY = (State.ACTIVE, State.STOPPING_PAUSED, State.STOPPING_CANCELED, State.STOPPING_KILLED)
ENDED = (State.COMPLETED, State.CANCELED, State.ERROR)


class CheckpointState(enum.StrEnum):
    COMPLETED = "COMPLETED"
    DAMAGED = "DAMAGED"
    DELETING = "DELETING"
    DELETED = "DELETED"


@dataclass(frozen=True)
class Record:
    table: ClassVar[str]
    id: int


@dataclass(frozen=True)
class ExperimentRecord(Record):
    table = "experiments"
    state: State
    in_foreground: bool  # it pauses when no `harness run` follows it any more
    config: ExperimentConfig
    submitted_config: ExperimentConfig  # before the seed was filled in, and before any `continue`
    config_path: str
    code_path: str
    source_digest: str
    storage: str | None  # its own folder in checkpoint_storage, as a path or a URL, or None for the home
    start: InitialCheckpoint | None
    launch: Launch
    created_at: str
    ended_at: str | None
    served_at: float  # when it was created or last got slots, which orders those that wait


@dataclass(frozen=True)
class TrialRecord(Record):
    table = "trials"
    experiment_id: int
    state: State
    seed: int
    hparams: dict[str, Any]
    threads: int | None
    restarts: int
    batches: int
    total_batches: int | None
    epoch_length: int | None
    message: str | None
    number: int  # within its search. It decides the seed and the bracket
    is_invalid: bool  # it raised InvalidHP


@dataclass(frozen=True)
class AttemptRecord(Record):
    table = "attempts"
    trial_id: int
    number: int
    is_running: bool
    slot: str | None  # all of them, with commas between
    storage: str
    events_read: int
    outcome: Outcome | None
    message: str | None
    asked_to_stop_at: float | None

    @property
    def slots(self) -> list[str]:
        return self.slot.split(",") if self.slot else []


@dataclass(frozen=True)
class MetricsRecord(Record):
    table = "metrics"
    trial_id: int
    number: int
    kind: str
    batches: int
    metrics: dict[str, Any]


@dataclass(frozen=True)
class CheckpointRecord(Record):
    table = "checkpoints"
    uuid: str
    trial_id: int
    state: CheckpointState
    batches: int
    storage: str
    size: int
    reason: str
    created_at: str
    metrics: dict[str, Any] | None  # of the validation at the same batch, if there was one


@dataclass(frozen=True)
class RungEntry(Record):
    """A trial's first result at a rung. A restart that gets there again changes nothing."""

    table = "rung_entries"
    trial_id: int
    rung: int
    batches: int
    score: float | None  # smaller is better, and None is NaN
    goes_on: bool | None  # None until the searcher has decided


@dataclass(frozen=True)
class RemoteRecord(Record):
    """How to reach an experiment's folder on an object store, also once its config names another."""

    table = "remotes"
    experiment_id: int
    url: str
    access: dict[str, Any]
