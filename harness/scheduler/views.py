"""Stored records as the dicts that commands print. Their keys are the public JSON output."""

from typing import Any

from harness.config.experiment import Searcher
from harness.scheduler.retention import best_first
from harness.scheduler.store.records import CheckpointRecord, CheckpointState, ExperimentRecord, State, TrialRecord
from harness.scheduler.store.store import Store

View = dict[str, Any]


def batches_trained(store: Store, trial: TrialRecord) -> int:
    """Fresher than the store while a worker runs."""
    attempts = store.attempts(trial.id)
    if attempts and attempts[-1].is_running:
        return store.home.attempt(trial.experiment_id, trial.id, attempts[-1].number).read_progress() or trial.batches
    return trial.batches


def shown_state(store: Store, experiment: ExperimentRecord, trials: list[TrialRecord]) -> str:
    if experiment.state is not State.ACTIVE:
        return experiment.state
    running = {attempt.trial_id for attempt in store.running_attempts()}
    return "QUEUED" if all(t.state is State.ACTIVE and t.id not in running for t in trials) else "RUNNING"


def experiment_summary(store: Store, experiment: ExperimentRecord) -> View:
    trials = store.trials(experiment.id)
    shares = [
        1.0 if trial.state is State.COMPLETED else batches_trained(store, trial) / (trial.total_batches or float("inf"))
        for trial in trials
    ]
    return {
        "id": experiment.id,
        "name": experiment.config.name,
        "description": experiment.config.description,
        "labels": experiment.config.labels,
        "state": shown_state(store, experiment, trials),
        "progress": sum(shares) / len(shares),
        "created_at": experiment.created_at,
        "ended_at": experiment.ended_at,
    }


def experiment_details(store: Store, experiment: ExperimentRecord, with_metrics: bool) -> View:
    return experiment_summary(store, experiment) | {
        "config": experiment.config.as_dict(),
        "trials": [trial_details(store, trial, with_metrics) for trial in store.trials(experiment.id)],
    }


def trial_details(store: Store, trial: TrialRecord, with_metrics: bool) -> View:
    experiment = store.experiment(trial.experiment_id)
    searcher = experiment.config.searcher
    checkpoints = store.checkpoints(trial.id)
    best: list[Any] = best_first([*store.metrics(trial.id, "validation"), *checkpoints], searcher)

    def first_of(records: list[CheckpointRecord]) -> View | None:
        return _checkpoint(store, records[0], trial, searcher) if records else None

    details = {
        "id": trial.id,
        "experiment_id": experiment.id,
        "state": shown_state(store, experiment, [trial]) if trial.state is State.ACTIVE else trial.state,
        "message": trial.message,
        "batches": batches_trained(store, trial),
        "total_batches": trial.total_batches,
        "restarts": trial.restarts,
        "attempts": len(store.attempts(trial.id)),
        "seed": trial.seed,
        "threads": trial.threads,
        "hyperparameters": trial.hparams,
        "best_validation": (
            {"metric": searcher.metric, "value": best[0].metrics[searcher.metric], "batches": best[0].batches}
            if best
            else None
        ),
        "best_checkpoint": first_of(best_first(checkpoints, searcher)),
        "latest_checkpoint": first_of(checkpoints),
        "tensorboard": str(store.home.tensorboard(experiment.id, trial.id)),
    }
    if with_metrics:
        details["metrics"] = {
            kind: [{"batches": row.batches, "metrics": row.metrics} for row in store.metrics(trial.id, kind)]
            for kind in ("training", "validation")
        }
    return details


def checkpoint_list(store: Store, trial: TrialRecord, with_deleted: bool) -> list[View]:
    searcher = store.experiment(trial.experiment_id).config.searcher
    states = list(CheckpointState) if with_deleted else [CheckpointState.COMPLETED, CheckpointState.DAMAGED]
    records = sorted((c for state in states for c in store.checkpoints(trial.id, state)), key=lambda c: c.id)
    return [_checkpoint(store, record, trial, searcher) for record in records]


def _checkpoint(store: Store, record: CheckpointRecord, trial: TrialRecord, searcher: Searcher) -> View:
    return {
        "uuid": record.uuid,
        "experiment_id": trial.experiment_id,
        "trial_id": trial.id,
        "state": record.state,
        "batches": record.batches,
        "reason": record.reason,
        "searcher_metric": (record.metrics or {}).get(searcher.metric),
        "validation_metrics": record.metrics,
        "size": record.size,
        "path": str(store.path_of(record)),
        "created_at": record.created_at,
    }
