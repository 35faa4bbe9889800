"""Stored records as the dicts that commands print. Their keys are the public JSON output."""

import math
from collections.abc import Container, Iterable, Iterator
from typing import Any

from harness.config.sections.searcher import Searcher
from harness.errors import InputError
from harness.policy.retention import best_first, best_validation
from harness.policy.search.progress import SearchProgress
from harness.records import (
    AttemptRecord,
    CheckpointRecord,
    CheckpointState,
    ExperimentRecord,
    State,
    TrialRecord,
)
from harness.scheduler.search_history import progress_of, progress_of_one
from harness.service.queries.health import CheckpointHealth
from harness.snapshots.working_folder import WorkingFolder
from harness.store.store import Store

View = dict[str, Any]


def batches_trained(store: Store, trial: TrialRecord) -> int:
    """Fresher than the store while a worker runs."""
    attempts = store.attempts(trial.id)
    if attempts and attempts[-1].is_running:
        return store.home.attempt(trial.experiment_id, trial.id, attempts[-1].number).read_progress() or trial.batches
    return trial.batches


def _is_under_way(store: Store, experiment: ExperimentRecord, attempt: AttemptRecord) -> bool:
    """Slurm queues a job before its attempt, and again after it."""
    folder = store.home.attempt(experiment.id, attempt.trial_id, attempt.number)
    return not experiment.launch.is_on_slurm or (folder.is_claimed() and attempt.outcome is None) or folder.job is None


def slurm_job_of(store: Store, trial: TrialRecord) -> int | None:
    """That of its newest attempt."""
    job = store.home.attempt(trial.experiment_id, trial.id, len(store.attempts(trial.id))).job
    return int(job_id) if job and (job_id := job.read_id()) else None


def shown_state(store: Store, experiment: ExperimentRecord, trials: list[TrialRecord]) -> str:
    if experiment.state is not State.ACTIVE:
        return experiment.state
    ids = {trial.id for trial in trials}
    is_running = any(
        each.trial_id in ids and _is_under_way(store, experiment, each) for each in store.running_attempts()
    )
    is_waiting = any(t.state is State.ACTIVE for t in trials) or experiment.config.searcher.is_a_search
    return "QUEUED" if is_waiting and not is_running else "RUNNING"


def _share_done(store: Store, experiment: ExperimentRecord, progress: SearchProgress) -> float:
    """A trial that waits at a rung counts as done, since most are."""

    def share(trial: TrialRecord) -> float:
        has_failed_in_a_search = trial.state is State.ERROR and experiment.config.searcher.is_a_search
        if trial.state is State.COMPLETED or has_failed_in_a_search or progress.held_at(trial):
            return 1.0
        if trial.total_batches:
            return batches_trained(store, trial) / trial.total_batches
        folders = (store.home.attempt(experiment.id, trial.id, each.number) for each in store.attempts(trial.id))
        return max((folder.read_share_done() for folder in folders), default=0)

    return sum(map(share, progress.trials)) / (len(progress.trials) + sum(progress.left_to_create()))


def experiment_summary(store: Store, experiment: ExperimentRecord) -> View:
    progress = progress_of(store, experiment)
    return {
        "id": experiment.id,
        "name": experiment.config.name,
        "description": experiment.config.description,
        "labels": experiment.config.labels,
        "state": shown_state(store, experiment, list(progress.trials)),
        "progress": _share_done(store, experiment, progress),
        "created_at": experiment.created_at,
        "ended_at": experiment.ended_at,
        "archived": store.home.archived_mark(experiment.id).exists(),
    }


def experiment_details(store: Store, experiment: ExperimentRecord, with_metrics: bool) -> View:
    progress, health = progress_of(store, experiment), CheckpointHealth(store)
    trials = [trial_details(store, trial, with_metrics, progress, health) for trial in progress.trials]
    return experiment_summary(store, experiment) | {
        "config": experiment.config.as_shown(),
        "trials": trials,
        "ranking": [trial["id"] for trial in ranked(trials, experiment.config.searcher)],
    }


def ranked(trials: list[View], searcher: Searcher) -> list[View]:
    """By their best validation. Then come those that had only NaN, those that failed, and those with no result."""

    def place(trial: View) -> tuple[int, float]:
        if trial["best_validation"] is None:
            return 3, 0
        value = trial["best_validation"]["value"]
        score = 0 if math.isnan(value) else searcher.score(value)
        return 2 if trial["state"] == State.ERROR else int(math.isnan(value)), score

    return sorted(trials, key=place)


def ranking_by(experiment: ExperimentRecord, metric: str | None, smaller_is_better: bool | None) -> Searcher:
    """What is left out is the experiment's own."""
    given = {"metric": metric, "smaller_is_better": smaller_is_better}
    return experiment.config.searcher.model_copy(update={key: each for key, each in given.items() if each is not None})


def top_checkpoints(
    store: Store,
    experiment: ExperimentRecord,
    count: int,
    searcher: Searcher | None = None,
    of_trials: Container[int] | None = None,
) -> list[View]:
    """Return each trial's best that is still whole, in the order in which `ranked` would put their trials."""
    best_of: dict[int, CheckpointRecord] = {}
    searcher, health = searcher or experiment.config.searcher, CheckpointHealth(store)
    for checkpoint in ranked_checkpoints(store, store.experiments_checkpoints(experiment.id), searcher):
        is_wanted = len(best_of) < count and (of_trials is None or checkpoint.trial_id in of_trials)
        if is_wanted and checkpoint.trial_id not in best_of and health.fault_of(checkpoint) is None:
            best_of[checkpoint.trial_id] = checkpoint
    return [checkpoint_view(store, each, searcher, health) for each in best_of.values()]


def ranked_checkpoints(store: Store, checkpoints: list[CheckpointRecord], searcher: Searcher) -> list[CheckpointRecord]:
    """Return those with the searcher's metric, best first. A trial that failed comes after the others."""
    trials = map(store.trial, {checkpoint.trial_id for checkpoint in checkpoints})
    failed = {trial.id for trial in trials if trial.state is State.ERROR}
    ranked = best_first(sorted(checkpoints, key=lambda each: each.id), searcher)
    return sorted(ranked, key=lambda each: each.trial_id in failed)


def check_group(store: Store, trials: Iterable[TrialRecord], group: str | None) -> None:
    known = {"training": None, "validation": None} | {g: None for t in trials for g in store.metric_groups(t.id)}
    if group is not None and group not in known:
        raise InputError(f"group is {group!r}. Choose {' or '.join(map(repr, known))}, or leave it out for all.")


def metric_rows(store: Store, trials: Iterable[TrialRecord], group: str | None = None) -> Iterator[View]:
    for trial in trials:
        groups = [group] if group else store.metric_groups(trial.id)
        for row in sorted((row for each in groups for row in store.metrics(trial.id, each)), key=lambda r: r.id):
            yield {"trial_id": trial.id, "group": row.kind, "batches": row.batches, "metrics": row.metrics}


def trial_details(
    store: Store,
    trial: TrialRecord,
    with_metrics: bool,
    progress: SearchProgress | None = None,
    health: CheckpointHealth | None = None,
) -> View:
    experiment = store.experiment(trial.experiment_id)
    state = shown_state(store, experiment, [trial]) if trial.state is State.ACTIVE else trial.state
    is_held = state == "QUEUED" and (progress or progress_of_one(store, experiment, trial)).held_at(trial) is not None
    searcher, secrets = experiment.config.searcher, experiment.config.secrets
    checkpoints, health = store.checkpoints(trial.id), health or CheckpointHealth(store)
    best = best_validation(store, trial, searcher)

    def first_of(records: list[CheckpointRecord]) -> View | None:
        return next((checkpoint_view(store, each, searcher, health) for each in health.intact(records)), None)

    details = {
        "id": trial.id,
        "experiment_id": experiment.id,
        "state": State.PAUSED if is_held else state,
        "message": trial.message and secrets.hide_in_output(trial.message),
        "batches": batches_trained(store, trial),
        "total_batches": trial.total_batches,
        "restarts": trial.restarts,
        "attempts": len(store.attempts(trial.id)),
        "slurm_job": slurm_job_of(store, trial),
        "seed": trial.seed,
        "threads": trial.threads,
        "hyperparameters": secrets.hidden_in(trial.hparams),
        "best_validation": (
            {"metric": searcher.metric, "value": best.metrics[searcher.metric], "batches": best.batches}
            if best
            else None
        ),
        "best_checkpoint": first_of(best_first(checkpoints, searcher)),
        "latest_checkpoint": first_of(checkpoints),
        "tensorboard": str(store.home.tensorboard(experiment.id, trial.id)),
        "working_folder": str(WorkingFolder(store.home.trial(experiment.id, trial.id)).path),
    }
    if with_metrics:
        details["metrics"] = {
            kind: [{"batches": row.batches, "metrics": row.metrics} for row in store.metrics(trial.id, kind)]
            for kind in store.metric_groups(trial.id)
        }
    return details


def checkpoint_list(
    store: Store, trial: TrialRecord, with_deleted: bool, health: CheckpointHealth | None = None
) -> list[View]:
    searcher, health = store.experiment(trial.experiment_id).config.searcher, health or CheckpointHealth(store)
    states = list(CheckpointState) if with_deleted else [CheckpointState.COMPLETED, CheckpointState.DAMAGED]
    records = sorted((c for state in states for c in store.checkpoints(trial.id, state)), key=lambda c: c.id)
    return [checkpoint_view(store, record, searcher, health) for record in records]


def checkpoint_view(store: Store, record: CheckpointRecord, searcher: Searcher, health: CheckpointHealth) -> View:
    trial = store.trial(record.trial_id)
    return {
        "uuid": record.uuid,
        "experiment_id": trial.experiment_id,
        "trial_id": trial.id,
        "state": health.state_of(record),
        "batches": record.batches,
        "reason": record.reason,
        "searcher_metric": (record.metrics or {}).get(searcher.metric),
        "validation_metrics": record.metrics,
        "size": record.size,
        "path": store.location_of(record),
        "created_at": record.created_at,
    }
