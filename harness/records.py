"""Experiments, trials, attempts and their results, as the store keeps them and the policies read them."""

import dataclasses
import enum
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

from harness.config.experiment import ExperimentConfig
from harness.config.secrets import Secrets
from harness.protocol.events import Outcome
from harness.protocol.faults import Fault, RestartState
from harness.protocol.forks import Fork
from harness.protocol.initial_checkpoint import InitialCheckpoint
from harness.protocol.side_files.resumes import Resume
from harness.protocol.side_files.usage import Usage

# An experiment that has ended keeps only these, which decide what it imports and the order of its sets.
KEPT_VARIABLES = ("PYTHONPATH", "PYTHONHASHSEED")
CHOOSE_A_PYTHON = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "VIRTUAL_ENV", "CONDA_PREFIX")
_CHOOSE_THE_GPUS = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
# It sets these aside, for going on where there is no shell to give new ones. None is a secret.
_SET_ASIDE = (*CHOOSE_A_PYTHON, *_CHOOSE_THE_GPUS, "HOME", "SLURM_CONF", "HARNESS_SLOTS", "OMP_NUM_THREADS")

_Item = TypeVar("_Item")


class State(enum.StrEnum):
    """The state of an experiment or a trial. `harness.policy.lifecycle` says how it may change."""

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


class Page(NamedTuple):
    """A slice of a listing. Without a limit it runs to the end."""

    offset: int = 0
    limit: int | None = None

    @property
    def in_sql(self) -> tuple[int, int]:
        """The values for `LIMIT ? OFFSET ?`."""
        return -1 if self.limit is None else self.limit, self.offset

    def of(self, items: Sequence[_Item]) -> list[_Item]:
        return list(items[self.offset :][: self.limit])


ALL = Page()


@dataclass(frozen=True)
class Launch:
    """What an experiment's trials take over from the command that submitted it: its Python, variables and slots."""

    python: str
    environment: dict[str, str]
    slots: list[str]  # empty where the executor's own queue does the sharing
    cores: int
    executor: str = "local"
    allocation: str | None = None  # the run of the user's own batch job that the slots belong to
    request: str | None = None  # the batch job and the command line that `harness run` was given there
    host: str | None = None  # the machine that has the slots, if other machines use the home too
    # Once it has ended: the variables that are set aside, and the names of all the others that it had.
    set_aside: dict[str, str] = dataclasses.field(default_factory=dict)
    forgotten: tuple[str, ...] = ()

    @property
    def has_shell_variables(self) -> bool:
        return not self.environment.keys() <= set(KEPT_VARIABLES)

    def without_shell_variables(self) -> "Launch":
        kept = {name: value for name, value in self.environment.items() if name in KEPT_VARIABLES}
        set_aside = self.set_aside | {name: value for name, value in self.environment.items() if name in _SET_ASIDE}
        forgotten = sorted({*self.forgotten, *self.environment} - {*kept, *set_aside})
        return dataclasses.replace(self, environment=kept, set_aside=set_aside, forgotten=tuple(forgotten))

    def over(self, earlier: "Launch") -> "Launch":
        """Add the earlier launch's variables that this one lacks, since a trial may have been submitted with them."""
        return dataclasses.replace(self, environment=earlier.environment | self.environment)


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
    is_archived: bool
    code_version: int = 1  # `continue --code` adds one
    fork: Fork | None = None
    waiting_for: str | None = None  # the disk or the GPU that keeps its trials from going on, for display

    @functools.cached_property
    def secrets(self) -> Secrets:
        """The secrets of the experiment's present and first configs, and of any parent's config that it replays."""
        replayed = (stretch.config for stretch in (self.fork.trunk if self.fork else ()))
        return Secrets.joined(config.secrets for config in (self.config, self.submitted_config, *replayed))


@dataclass(frozen=True)
class TrialRecord(Record):
    table = "trials"
    experiment_id: int
    state: State
    seed: int
    hparams: dict[str, Any]
    threads: int | None
    restarts: int  # since it was created or last continued
    batches: int
    total_batches: int | None
    epoch_length: int | None
    message: str | None
    number: int  # its place in its search, which decides its seed and its bracket
    is_invalid: bool  # it raised InvalidHP
    parent_id: int | None = None  # the trial whose checkpoint it started from
    created_at: str | None = None  # release 0.1.0 recorded no times of trials, attempts or reports
    ended_at: str | None = None
    restart_state: RestartState = dataclasses.field(default_factory=RestartState)
    restart_at: float = 0  # Its next attempt starts no earlier, in seconds since the epoch.
    has_diverged: bool = False
    forked_at: int | None = None  # Its reports up to this batch are its parent's.

    @property
    def has_failed(self) -> bool:
        """Whether it ended without a result. Divergence is a result, which a retry would only repeat."""
        return self.state is State.ERROR and not self.has_diverged


@dataclass(frozen=True)
class AttemptRecord(Record):
    table = "attempts"
    trial_id: int
    number: int
    is_running: bool
    executor: str
    slots: list[str]
    storage: str
    events_read: int
    outcome: Outcome | None
    message: str | None
    asked_to_stop_at: float | None
    started_at: str | None  # when it was handed to its executor, so before any wait in a cluster's queue
    ended_at: str | None
    fault: Fault | None = None
    code_version: int = 1
    resume: Resume | None = None  # what it found when it checked itself against the attempts before it
    nondeterminism: str | None = None  # why its kernels may not repeat
    usage: Usage | None = None  # It is summed up when the attempt ends.


@dataclass(frozen=True)
class MetricsRecord(Record):
    table = "metrics"
    trial_id: int
    number: int
    kind: str
    batches: int
    metrics: dict[str, Any]
    reported_at: float | None  # in seconds since the epoch, by the worker's clock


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
