"""Who holds each slot and who waits, as `harness queue` prints it."""

from harness.policy.allotment import Claim
from harness.policy.demand import demand_of
from harness.records import ExperimentRecord, State
from harness.scheduler.search_history import progress_of
from harness.scheduler.searches import wanting_to_run
from harness.service.queries.experiments import View, batches_trained, slurm_job_of
from harness.store.store import Store


def queue(store: Store) -> View:
    experiments, running = store.busy_experiments(), store.running_attempts()
    holders = []
    for attempt in running:
        trial = store.trial(attempt.trial_id)
        holders.append(
            _about(store.experiment(trial.experiment_id))
            | {"trial_id": trial.id, "slots": attempt.slots, "is_stopping": attempt.asked_to_stop_at is not None}
            | {"batches": batches_trained(store, trial), "total_batches": trial.total_batches}
            | {"slurm_job": slurm_job_of(store, trial)}
        )
    taken = {slot for attempt in running for slot in attempt.slots}
    every_slot = dict.fromkeys(slot for experiment in experiments for slot in experiment.launch.slots)
    waiting = []
    for experiment in (experiment for experiment in experiments if experiment.state is State.ACTIVE):
        progress = progress_of(store, experiment)
        claim = demand_of(experiment, progress, running).claim
        trials = len(wanting_to_run(progress, {each.trial_id for each in running})) + sum(progress.left_to_create())
        view = {"trials": trials, "slots_per_trial": claim.slots_per_trial, "is_at_its_limit": _is_limited(claim)}
        waiting += [((claim.priority, claim.share, claim.served_at), _about(experiment) | view)] if trials else []
    return {
        "running": sorted(holders, key=lambda holder: holder["slots"]),
        "free_slots": [slot for slot in every_slot if slot not in taken],
        "waiting": [view for _, view in sorted(waiting, key=lambda pair: pair[0])],
    }


def _is_limited(claim: Claim) -> bool:
    """Whether it would not use another slot: for max_slots, max_concurrent_trials, or results that it waits for."""
    return not claim.wanted and claim.share + claim.slots_per_trial <= len(claim.launch.slots)


def _about(experiment: ExperimentRecord) -> View:
    config = experiment.config
    return {"experiment_id": experiment.id, "name": config.name, "priority": config.resources.priority}
