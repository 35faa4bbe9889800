"""Sums up experiments for a list. It imports none of what a full description needs, so that a list starts quickly."""

from harness.policy.search.progress import SearchProgress
from harness.records import ALL, BUSY, ExperimentRecord, Page, State, TrialRecord
from harness.scheduler.searches.history import progress_in_brief
from harness.service.queries import activity, usage
from harness.service.queries.views import ExperimentSummary
from harness.store.store import Store


def summaries(store: Store, with_archived: bool = True, page: Page = ALL) -> list[ExperimentSummary]:
    return [summary_of(store, each, progress_in_brief(store, each)) for each in store.experiments(with_archived, page)]


def summary_of(store: Store, experiment: ExperimentRecord, progress: SearchProgress) -> ExperimentSummary:
    at_rest, hidden = progress.created - len(progress.trials), experiment.secrets.hidden_in
    done = at_rest + sum(_share_done(store, experiment, trial, progress) for trial in progress.trials)
    planned = progress.created + sum(progress.left_to_create())
    return ExperimentSummary(
        id=experiment.id,
        name=hidden(experiment.config.name),
        description=hidden(experiment.config.description),
        labels=hidden(experiment.config.labels),
        state=activity.shown_state(store, experiment, list(progress.trials)),
        waiting_for=cause_of_waiting(store, experiment),
        progress=done / planned,
        seconds_left=_seconds_left(store, experiment, progress),
        created_at=experiment.created_at,
        ended_at=experiment.ended_at,
        archived=experiment.is_archived,
        code_version=experiment.code_version,
    )


def cause_of_waiting(store: Store, experiment: ExperimentRecord) -> str | None:
    """Return which disk, GPU or batch job the experiment waits for, if any."""
    if experiment.state not in BUSY:
        return None
    attempts = store.running_attempts_of(experiment.id)
    return activity.waiting_for(store, experiment) or activity.job_waits_for(store, attempts)


def _seconds_left(store: Store, experiment: ExperimentRecord, progress: SearchProgress) -> float | None:
    """Take each trial that is to come to last as long as those before it, on as many slots as there are now."""
    own = {trial.id: trial for trial in progress.trials} if experiment.state is State.ACTIVE else {}
    running = [(own[each.trial_id], each) for each in store.running_attempts() if each.trial_id in own]
    estimates = [
        usage.seconds_left(trial, activity.batches_trained(store, trial), usage.of_attempt(store, attempt))
        for trial, attempt in running
    ]
    to_come = sum(progress.left_to_create()) + len(progress.ready_trials({trial.id for trial, _ in running}))
    if not (left := [each for each in estimates if each is not None]):
        # A script does not tell its length, so those that run are taken to be halfway.
        usual = store.seconds_of_a_completed_trial(experiment.id) if running else None
        return usual * (to_come / len(running) + 0.5) if usual else None
    spent = store.seconds_trained(experiment.id) + sum(usage.of_attempt(store, each).seconds for _, each in running)
    return max(*left, (sum(left) + to_come * (spent + sum(left)) / progress.created) / len(running))


def _share_done(store: Store, experiment: ExperimentRecord, trial: TrialRecord, progress: SearchProgress) -> float:
    """Return how much of the trial is done. One that waits at a rung counts as done, since few are promoted."""
    has_failed_in_a_search = trial.state is State.ERROR and experiment.config.searcher.is_a_search
    if trial.state is State.COMPLETED or has_failed_in_a_search or progress.held_at(trial):
        return 1.0
    if trial.total_batches:
        return activity.batches_trained(store, trial) / trial.total_batches
    return max((store.folder_of(attempt).read_share_done() for attempt in store.attempts(trial.id)), default=0)
