"""Queries about slots: who holds each, and who waits."""

import math
import time
from datetime import UTC, datetime

from harness.executors.registry import EXECUTORS
from harness.policy.demand import demand_of
from harness.policy.slots import free_slots
from harness.records import AttemptRecord, State
from harness.scheduler.preemption import is_protected, would_lose_its_work
from harness.scheduler.searches.history import progress_in_brief
from harness.service.queries.activity import batches_trained, job_id, job_waits_for, waiting_for
from harness.service.queries.views import QueueView, RunningTrial, WaitingExperiment
from harness.store.store import Store


def describe_queue(store: Store) -> QueueView:
    running = store.running_attempts()
    taken = {slot for attempt in running for slot in attempt.slots}
    every_slot = dict.fromkeys(slot for experiment in store.busy_experiments() for slot in experiment.launch.slots)
    return QueueView(
        running=[_running_trial(store, attempt) for attempt in sorted(running, key=lambda attempt: attempt.slots)],
        free_slots=[slot for slot in every_slot if slot not in taken],
        waiting=_waiting_experiments(store, running),
    )


def lacks_free_slots(store: Store, experiment_id: int) -> bool:
    experiment = store.experiment(experiment_id)
    slots, taken = experiment.launch.slots, {slot for attempt in store.running_attempts() for slot in attempt.slots}
    return bool(slots) and free_slots(slots, experiment.config.resources.slots_per_trial, taken) is None


def lost_in_a_pause(store: Store, experiment_id: int) -> list[str]:
    """Return a sentence for each running trial that has nothing to resume from, as far as the harness knows."""
    return [
        f"Trial {each.trial_id} has never saved a checkpoint. It gets SIGTERM, and loses the {_time_run(each)} that "
        "it has run, unless its script resumes from its own files. Its working folder is kept."
        for each in store.running_attempts_of(experiment_id)
        if would_lose_its_work(store, each) and EXECUTORS[each.executor].has_started(store.folder_of(each))
    ]


def _time_run(attempt: AttemptRecord) -> str:
    now = datetime.now(UTC)
    seconds = (now - datetime.fromisoformat(attempt.started_at or now.isoformat())).total_seconds()
    if seconds < 120:
        return f"{seconds:.0f} seconds" if seconds >= 1.5 else "second"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"


def _running_trial(store: Store, attempt: AttemptRecord) -> RunningTrial:
    trial, config = store.trial(attempt.trial_id), store.experiment_of(attempt.trial_id).config
    return RunningTrial(
        experiment_id=trial.experiment_id,
        name=config.secrets.hidden_in(config.name),
        priority=config.resources.priority,
        trial_id=trial.id,
        slots=attempt.slots,
        is_stopping=attempt.asked_to_stop_at is not None,
        is_preemptible=not is_protected(store, attempt),
        batches=batches_trained(store, trial),
        total_batches=trial.total_batches,
        slurm_job=job_id(store, trial),
        waiting_for=job_waits_for(store, [attempt]),
    )


def _waiting_experiments(store: Store, running: list[AttemptRecord]) -> list[WaitingExperiment]:
    """Return the waiting experiments in the order in which they will be served."""
    waiting = []
    for experiment in store.busy_experiments():
        progress = progress_in_brief(store, experiment)
        trials = len(progress.ready_trials({each.trial_id for each in running})) + sum(progress.left_to_create())
        if experiment.state is not State.ACTIVE or not trials:
            continue
        demand = demand_of(experiment, progress, running, time.time())
        claim = demand.claim
        backing_off = "A restart is backing off." if demand.changes_at < math.inf and not claim.wanted else None
        view = WaitingExperiment(
            experiment_id=experiment.id,
            name=experiment.secrets.hidden_in(experiment.config.name),
            priority=claim.priority,
            trials=trials,
            slots_per_trial=claim.slots_per_trial,
            # It would not use another slot, because of max_slots, max_concurrent_trials or results that it waits for.
            is_at_its_limit=not claim.wanted and claim.share + claim.slots_per_trial <= len(claim.slots),
            waiting_for=waiting_for(store, experiment) or backing_off,
        )
        waiting.append(((claim.priority, claim.share, claim.served_at), view))
    return [view for _, view in sorted(waiting, key=lambda pair: pair[0])]
