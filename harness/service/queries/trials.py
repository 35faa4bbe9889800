"""Queries about trials."""

import time
from pathlib import Path
from typing import Any, NamedTuple

from harness.policy.advice import way_forward
from harness.policy.retention import best_first
from harness.policy.search.progress import SearchProgress
from harness.protocol.events import Outcome
from harness.protocol.side_files.resumes import Resume
from harness.records import ALL, AttemptRecord, CheckpointRecord, ExperimentRecord, Page, State, TrialRecord
from harness.scheduler.forks import departure_on_the_trunk
from harness.scheduler.searches.history import progress_of_one
from harness.service.queries import checkpoints, provenance, usage
from harness.service.queries.activity import batches_trained, job_id, job_waits_for, shown_state, waiting_for
from harness.service.queries.health import CheckpointHealth
from harness.service.queries.metrics import groups_as_shown, history
from harness.service.queries.views import BestValidation, CheckpointView, ResumeView, TrialView
from harness.snapshots.working_folder import WorkingFolder
from harness.store.store import Store


class TrialStatus(NamedTuple):
    """Holds the few fields that a command which follows a trial polls several times a second."""

    experiment_id: int
    state: str
    has_ended: bool
    batches: int
    total_batches: int | None
    last_outcome: Outcome | None
    attempts: int


def ids(store: Store, experiment_id: int, page: Page = ALL) -> list[int]:
    return [trial.id for trial in store.trials(store.experiment(experiment_id).id, page)]


def status(store: Store, trial_id: int) -> TrialStatus:
    trial, attempts = store.trial(trial_id), store.attempts(trial_id)
    state = shown_state(store, store.experiment(trial.experiment_id), [trial])
    position = batches_trained(store, trial), trial.total_batches
    last_outcome = attempts[-1].outcome if attempts else None
    return TrialStatus(
        trial.experiment_id, state, trial.state is not State.ACTIVE, *position, last_outcome, len(attempts)
    )


def hyperparameters(store: Store, trial_id: int) -> dict[str, Any]:
    """Return the hyperparameters as the trial gets them, with no secret hidden."""
    return store.trial(trial_id).hparams


def tensorboard_folders(store: Store, experiment_id: int) -> dict[int, Path]:
    return {trial_id: store.home.tensorboard(experiment_id, trial_id) for trial_id in ids(store, experiment_id)}


def describe(store: Store, trial_id: int, with_metrics: bool = False) -> TrialView:
    trial, experiment = store.trial(trial_id), store.experiment_of(trial_id)
    progress = progress_of_one(store, experiment, trial)
    return view_of(store, experiment, trial, progress, CheckpointHealth(store), with_metrics)


def of_experiment(store: Store, experiment_id: int, with_metrics: bool = False, page: Page = ALL) -> list[TrialView]:
    experiment, trials = store.experiment(experiment_id), store.trials(experiment_id, page)
    progress, health = SearchProgress(experiment.config, trials, store.rung_entries_of(trials)), CheckpointHealth(store)
    return [view_of(store, experiment, trial, progress, health, with_metrics) for trial in trials]


def state_of(store: Store, experiment: ExperimentRecord, trial: TrialRecord, progress: SearchProgress) -> str:
    state = shown_state(store, experiment, [trial]) if trial.state is State.ACTIVE else trial.state
    return State.PAUSED if state == "QUEUED" and progress.held_at(trial) else state


def best_of(store: Store, experiment: ExperimentRecord, trial: TrialRecord) -> BestValidation | None:
    best = store.recorded_best(trial.id)
    return BestValidation(metric=experiment.config.searcher.metric, value=best[0], batches=best[1]) if best else None


def _trial_waits_for(store: Store, experiment: ExperimentRecord, trial: TrialRecord) -> str | None:
    if trial.state is not State.ACTIVE:
        return None
    is_backing_off = experiment.state is State.ACTIVE and (seconds := trial.restart_at - time.time()) > 0
    if cause := waiting_for(store, experiment) or job_waits_for(store, store.attempts(trial.id)[-1:]):
        return cause
    return f"Its restart is due in {seconds:.0f} s." if is_backing_off else None


def nondeterminism_of(store: Store, experiment: ExperimentRecord, attempts: list[AttemptRecord]) -> str | None:
    own = next((each.nondeterminism for each in reversed(attempts) if each.nondeterminism), None)
    return own or departure_on_the_trunk(store, experiment)


def is_exact(attempts: list[AttemptRecord], nondeterminism: str | None) -> bool:
    return nondeterminism is None and all(each.resume.cause is None for each in attempts if each.resume)


def _resume_view(attempt: int, resume: Resume) -> ResumeView:
    return ResumeView(
        attempt=attempt,
        batches=resume.batches,
        reproduced=resume.reproduced,
        next_data_matches=resume.next_data_matches,
        differs_at=resume.differs_at,
        exact=resume.cause is None,
        summary=str(resume),
    )


def view_of(
    store: Store,
    experiment: ExperimentRecord,
    trial: TrialRecord,
    progress: SearchProgress,
    health: CheckpointHealth,
    with_metrics: bool,
) -> TrialView:
    state = state_of(store, experiment, trial, progress)
    searcher, secrets = experiment.config.searcher, experiment.secrets
    saved, attempts = store.checkpoints(trial.id), store.attempts(trial.id)
    usages, batches = [usage.of_attempt(store, each) for each in attempts], batches_trained(store, trial)
    is_running = state == "RUNNING" and attempts and attempts[-1].is_running
    resumes = [_resume_view(each.number, each.resume) for each in attempts if each.resume]
    nondeterminism = nondeterminism_of(store, experiment, attempts)
    has_ended_early = trial.state is State.COMPLETED and trial.batches != trial.total_batches

    def first_intact(records: list[CheckpointRecord]) -> CheckpointView | None:
        return next((checkpoints.view_of(store, each, experiment, health) for each in health.intact(records)), None)

    view = TrialView(
        id=trial.id,
        experiment_id=experiment.id,
        parent_id=trial.parent_id,
        source=provenance.source_of(experiment, trial),
        state=state,
        message=trial.message
        and secrets.hide_in_output(trial.message)
        + way_forward(experiment, trial, attempts, bool(saved), store.was_attached(attempts)),
        waiting_for=_trial_waits_for(store, experiment, trial),
        diverged=trial.has_diverged,
        plateaued=has_ended_early and store.has_plateaued(trial.id, searcher),
        exact=is_exact(attempts, nondeterminism),
        nondeterminism=nondeterminism,
        resumes=resumes,
        skipped_batches=list(trial.restart_state.skipped_batches),
        code_version=attempts[-1].code_version if attempts else None,
        batches=batches,
        total_batches=trial.total_batches,
        restarts=trial.restarts,
        attempts=len(attempts),
        attempt_history=[usage.attempt_view(trial, *pair) for pair in zip(attempts, usages, strict=True)],
        usage=usage.view_of(trial, usages),
        seconds_left=usage.seconds_left(trial, batches, usages[-1]) if is_running else None,
        slurm_job=job_id(store, trial),
        seed=trial.seed,
        threads=trial.threads,
        hyperparameters=secrets.hidden_in(trial.hparams),
        best_validation=best_of(store, experiment, trial),
        best_checkpoint=first_intact(best_first(saved, searcher)),
        latest_checkpoint=first_intact(saved),
        tensorboard=str(store.home.tensorboard(experiment.id, trial.id)),
        working_folder=str(WorkingFolder(store.home.trial(experiment.id, trial.id)).path),
        created_at=trial.created_at,
        ended_at=trial.ended_at,
    )
    if with_metrics:
        groups = groups_as_shown(store, trial.id, experiment.secrets)
        view["metrics"] = {group: history(store, trial.id, group) for group in groups}
    return view
