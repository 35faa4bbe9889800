"""What the end of an attempt means for its trial."""

from harness.attempt.events import Ended
from harness.scheduler.executors.exit import Exit
from harness.scheduler.retention import apply_retention
from harness.scheduler.store.records import AttemptRecord, State
from harness.scheduler.store.store import Store


def end_attempt(store: Store, attempt: AttemptRecord, exit_: Exit) -> str | None:
    """Record it, and return a line for the trial's log if there is something to say."""
    with store.transaction():
        note = _record(store, attempt, exit_.ending)
        trial = store.trial(attempt.trial_id)
        if exit_.has_successor:
            carried = {name: getattr(attempt, name) for name in ("trial_id", "slot", "storage", "asked_to_stop_at")}
            store.insert(AttemptRecord, number=attempt.number + 1, is_running=True, **carried)
        experiment = store.experiment(trial.experiment_id)
        if exit_.why_paused and trial.state is State.ACTIVE and experiment.state is State.ACTIVE:
            store.update(experiment, state=State.STOPPING_PAUSED)
            return exit_.why_paused
        return note


def _record(store: Store, attempt: AttemptRecord, silent: Ended) -> str | None:
    trial = store.trial(attempt.trial_id)
    experiment = store.experiment(trial.experiment_id)
    if experiment.state is State.STOPPING_KILLED or trial.state is State.CANCELED:
        silent = Ended("paused", "The worker was killed on request.")
    outcome, message = (
        (silent.outcome, silent.message) if attempt.outcome is None else (attempt.outcome, attempt.message)
    )
    store.update(attempt, is_running=False, outcome=outcome, message=message)
    if outcome == "held" or trial.state is not State.ACTIVE:
        return message
    if outcome in ("completed", "invalid"):
        store.update(trial, state=State.COMPLETED, message=message, is_invalid=outcome == "invalid")
        apply_retention(store, experiment, [trial])
        return f"The trial raised InvalidHP: {message}" if outcome == "invalid" else None
    # Whatever comes next starts from the newest checkpoint.
    store.update(trial, batches=next((checkpoint.batches for checkpoint in store.checkpoints(trial.id)), 0))
    if outcome == "paused":
        return message
    limit = experiment.config.max_restarts
    if outcome == "failed" and trial.restarts < limit:
        store.update(trial, restarts=trial.restarts + 1)
        return f"Attempt {attempt.number} failed, using restart {trial.restarts + 1} of {limit}. {message}"
    store.update(trial, state=State.ERROR, message=message)
    why = "a restart would not help" if outcome == "broken" else f"max_restarts ({limit}) is used up"
    first_line = (message or "").partition("\n")[0]
    return f"Attempt {attempt.number} failed, and {why}. {first_line}"
