"""The types of the queries' answers. Their keys are the public JSON output."""

from typing import Any, NotRequired, TypedDict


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


class BestValidation(TypedDict):
    metric: str
    value: float
    batches: int


class MetricsAtBatch(TypedDict):
    batches: int
    metrics: dict[str, Any]


class Report(TypedDict):
    trial_id: int
    group: str
    batches: int
    metrics: dict[str, Any]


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
    created_at: str
    ended_at: str | None
    archived: bool
    code_version: int


class SampleView(TypedDict):
    """One choice of hyperparameters, with the mean and the standard deviation of its trials' best validations."""

    trial_ids: list[int]  # best first
    results: int  # how many of them have a validation
    mean: float | None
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
