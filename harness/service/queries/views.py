"""The types of the queries' answers. Their keys are the public JSON output."""

from typing import Annotated, Any, Generic, Literal, NotRequired, TypeVar

from pydantic import WithJsonSchema
from typing_extensions import TypedDict  # Before Python 3.12, pydantic can describe only this one.

_Item = TypeVar("_Item")
# A reported value. JSON has no NaN or infinity, so those are written as text.
Number = Annotated[
    float,
    WithJsonSchema({"anyOf": [{"type": "number"}, {"type": "boolean"}, {"enum": ["NaN", "Infinity", "-Infinity"]}]}),
]


class Listing(TypedDict, Generic[_Item]):
    """One page of a list, and the length of the whole list."""

    items: list[_Item]
    total: int


class CheckpointView(TypedDict):
    uuid: str
    experiment_id: int
    trial_id: int
    state: str
    batches: int
    reason: str
    searcher_metric: Any
    validation_metrics: dict[str, Any] | None
    size: int
    path: str
    created_at: str


class GitView(TypedDict):
    commit: str
    branch: str | None
    dirty: bool


class CheckpointReport(CheckpointView):
    code_version: int | None
    git: GitView | None


class ProvenanceView(TypedDict):
    code_version: int
    git: GitView | None
    command: str
    folder: str
    host: str
    python: str
    packages: dict[str, str]


class SourceView(TypedDict):
    """What a trial started from."""

    kind: Literal["fork", "resume", "warm_start"]
    checkpoint: str | None  # a uuid for a fork, which has none if it replays its parent from the start
    trial_id: int | None  # For a fork it stays, even once that trial is deleted.
    at_batch: int | None  # of a fork


class UsageView(TypedDict):
    """Sampled figures, each of which is None where nothing was sampled."""

    seconds: float | None
    batches_per_second: float | None
    records_per_second: float | None
    data_wait: float | None  # as a share of the time
    cpu_cores: float | None
    peak_memory: int | None
    gpu_percent: float | None
    peak_gpu_memory: int | None


class UsageSample(TypedDict):
    """The figures of the time since the sample before. One sample has either the pace, or one host's resources."""

    attempt: int
    time: float
    batches: int | None
    batches_per_second: float | None
    data_wait: float | None
    host: str | None
    cpu_cores: float | None
    memory: int | None
    gpu_percent: float | None
    gpu_memory: int | None


class AttemptView(TypedDict):
    number: int
    outcome: str | None
    started_at: str | None
    ended_at: str | None
    code_version: int
    hosts: list[str]
    devices: list[str]
    usage: UsageView


class BestValidation(TypedDict):
    metric: str
    value: Number
    batches: int


class MetricsAtBatch(TypedDict):
    batches: int
    metrics: dict[str, Any]


class Report(TypedDict):
    trial_id: int
    group: str
    batches: int
    metrics: dict[str, Any]
    time: float | None  # in seconds since the epoch


class ResumeView(TypedDict):
    attempt: int
    batches: int
    reproduced: int
    next_data_matches: bool | None
    differs_at: int | None
    exact: bool
    summary: str


class TrialView(TypedDict):
    id: int
    experiment_id: int
    parent_id: int | None
    source: SourceView | None
    state: str
    message: str | None
    waiting_for: str | None
    diverged: bool
    plateaued: bool
    exact: bool
    nondeterminism: str | None
    resumes: list[ResumeView]
    skipped_batches: list[int]
    code_version: int | None
    batches: int
    total_batches: int | None
    restarts: int
    attempts: int
    attempt_history: list[AttemptView]
    usage: UsageView
    seconds_left: float | None
    slurm_job: int | None
    seed: int
    threads: int | None
    hyperparameters: dict[str, Any]
    best_validation: BestValidation | None
    best_checkpoint: CheckpointView | None
    latest_checkpoint: CheckpointView | None
    tensorboard: str
    working_folder: str
    created_at: str | None
    ended_at: str | None
    metrics: NotRequired[dict[str, list[MetricsAtBatch]]]  # by group


class ExperimentSummary(TypedDict):
    id: int
    name: str | None
    description: str | None
    labels: list[str]
    state: str
    waiting_for: str | None
    progress: float
    seconds_left: float | None
    created_at: str
    ended_at: str | None
    archived: bool
    code_version: int


class SampleView(TypedDict):
    """One choice of hyperparameters, with the mean and the standard deviation of its trials' best validations."""

    trial_ids: list[int]  # best first
    results: int  # how many of them have a validation
    mean: Number | None
    std: float | None


class Importance(TypedDict):
    shares: dict[str, float]  # largest first
    samples: int
    unknown_because: str | None


class ExperimentView(ExperimentSummary):
    config: dict[str, Any]
    trials: list[TrialView]
    ranking: list[int]
    samples: list[SampleView]  # best first


class ExperimentReport(ExperimentView):
    importance: Importance
    provenance: ProvenanceView | None  # of the code that it runs now
    code_versions: list[ProvenanceView]


class Change(TypedDict):
    name: str
    a: Any  # None also stands for a side that lacks it.
    b: Any


class FileChange(TypedDict):
    name: str
    change: Literal["added", "removed", "changed"]
    patch: str | None  # A file that is private, large or no text has none.


class ExperimentDiff(TypedDict):
    a: int
    b: int
    config: list[Change]
    git: list[Change]
    code: list[FileChange]
    packages: list[Change] | None  # None if either has no record of them
    results: list[Change]


class _InTheQueue(TypedDict):
    experiment_id: int
    name: str | None
    priority: int


class RunningTrial(_InTheQueue):
    trial_id: int
    slots: list[str]
    is_stopping: bool
    is_preemptible: bool
    batches: int
    total_batches: int | None
    slurm_job: int | None
    waiting_for: str | None


class WaitingExperiment(_InTheQueue):
    trials: int
    slots_per_trial: int
    is_at_its_limit: bool
    waiting_for: str | None


class QueueView(TypedDict):
    running: list[RunningTrial]
    free_slots: list[str]
    waiting: list[WaitingExperiment]
