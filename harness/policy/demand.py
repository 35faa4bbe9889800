"""What an experiment holds and wants, for the allotment of slots and for `harness queue`."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass

from harness.config.sections.base import LARGEST_COUNT
from harness.policy.allotment import Claim, Holder
from harness.policy.search.progress import SearchProgress
from harness.records import AttemptRecord, ExperimentRecord, TrialRecord

_MOST_NEW_AT_ONCE = 256  # a grid may be vast, and the next plan makes more


@dataclass(frozen=True)
class Demand:
    claim: Claim
    next_up: list[TrialRecord | int]  # trials, and then the numbers of those yet to be created
    changes_at: float  # when a restart that is backing off falls due


def demand_of(
    experiment: ExperimentRecord,
    progress: SearchProgress,
    running: Sequence[AttemptRecord],
    now: float,
    may_create: bool = True,
    protected: Container[int] = (),
) -> Demand:
    """Return the demand. `protected` has the ids of the attempts that other experiments may not pause."""
    resources, launch = experiment.config.resources, experiment.launch
    ids = {trial.id for trial in progress.trials}
    own = sorted((attempt for attempt in running if attempt.trial_id in ids), key=lambda attempt: attempt.id)
    # Trials that take no slot are limited as if each took one, or a search of them would swamp the cores.
    slots = len(launch.slots) or LARGEST_COUNT
    most = min(resources.max_slots or slots, slots) // resources.ranks
    most = min(most, sum(bracket.concurrency for bracket in progress.brackets))
    ready = progress.ready_trials({attempt.trial_id for attempt in own})
    # A trial that is backing off keeps its place. New trials in its stead would most likely fail in the same way.
    due_later = [trial.restart_at for trial in ready if trial.restart_at > now]
    next_up: list[TrialRecord | int] = [trial for trial in ready if trial.restart_at <= now]
    if may_create:
        next_up += progress.next_numbers(min(most, _MOST_NEW_AT_ONCE))
    holders = [Holder(each.id, each.slots, each.id not in protected) for each in own if each.asked_to_stop_at is None]
    claim = Claim(
        experiment.id,
        launch.slots,
        resources.priority,
        experiment.served_at,
        resources.slots_per_trial if launch.slots else 0,
        most_trials=most,
        holders=holders,
        # A trial that is stopping still counts against the limit, so that it is never exceeded.
        wanted=min(len(next_up), max(most - len(own) - len(due_later), 0)),
    )
    return Demand(claim, next_up, min(due_later, default=math.inf))
