"""What trials are doing right now: how far they are, whether they run, and what they wait for."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from harness.records import BUSY, AttemptRecord, ExperimentRecord, State, TrialRecord
from harness.store.store import Store
from harness.system.disks import outage_of

if TYPE_CHECKING:
    from harness.executors.base import Executor


def batches_trained(store: Store, trial: TrialRecord) -> int:
    """Return the trial's position. While a worker runs, its folder has a fresher one than the store."""
    attempts = store.attempts(trial.id)
    if attempts and attempts[-1].is_running:
        return store.folder_of(attempts[-1]).read_progress() or trial.batches
    return trial.batches


def job_id(store: Store, trial: TrialRecord) -> int | None:
    """Return the batch job of the trial's newest attempt, if it has one."""
    attempts = store.attempts(trial.id)
    return _executor_of(attempts[-1]).job_id(store.folder_of(attempts[-1])) if attempts else None


def shown_state(store: Store, experiment: ExperimentRecord, trials: list[TrialRecord]) -> str:
    """Return the state of some of an experiment's trials together, with ACTIVE told apart as QUEUED or RUNNING."""
    if experiment.state is not State.ACTIVE:
        return experiment.state
    trial_ids = {trial.id for trial in trials}
    attempts = [attempt for attempt in store.running_attempts() if attempt.trial_id in trial_ids]
    is_running = any(not _executor_of(each).is_queued(store.folder_of(each), each) for each in attempts)
    is_waiting = any(trial.state is State.ACTIVE for trial in trials) or experiment.config.searcher.is_a_search
    return "QUEUED" if is_waiting and not is_running else "RUNNING"


def waiting_for(store: Store, experiment: ExperimentRecord) -> str | None:
    """Return which disk or GPU keeps the experiment from going on. A scheduler cannot record that the home is full."""
    if experiment.state not in BUSY:
        return None
    cause = outage_of(store.home.root, tries_writing=False) or experiment.waiting_for
    return cause and experiment.secrets.hide_in_output(cause)


def job_waits_for(store: Store, attempts: Iterable[AttemptRecord]) -> str | None:
    """Return why the first of one experiment's attempts waits for its job, if they all do."""
    first = None
    for attempt in attempts:
        if not (attempt.is_running and (cause := _executor_of(attempt).waiting_for(store.folder_of(attempt)))):
            return None
        first = first or store.experiment_of(attempt.trial_id).secrets.hide_in_output(cause)
    return first


def _executor_of(attempt: AttemptRecord) -> type["Executor"]:
    from harness.executors.registry import EXECUTORS  # A late import keeps a list quick while nothing runs.

    return EXECUTORS[attempt.executor]
