"""What the end of an attempt means for its trial."""

import signal

from harness.attempt.events import Outcome
from harness.attempt.exits import describe_exit
from harness.scheduler.executors.local import Exit
from harness.scheduler.retention import apply_retention
from harness.scheduler.store.records import AttemptRecord, State
from harness.scheduler.store.store import Store


def end_attempt(store: Store, attempt: AttemptRecord, exit_: Exit) -> str | None:
    """Record it, and return a line for the trial's log if there is something to say."""
    with store.transaction():
        trial = store.trial(attempt.trial_id)
        experiment = store.experiment(trial.experiment_id)
        was_killed = experiment.state is State.STOPPING_KILLED or trial.state is State.CANCELED
        if attempt.outcome is not None:
            outcome, message = attempt.outcome, attempt.message
        else:
            outcome, message = _silent_outcome(exit_, was_killed)
        store.update(attempt, is_running=False, outcome=outcome, message=message)
        limit = experiment.config.max_restarts
        if outcome == "held" or trial.state is State.CANCELED:
            return message
        if outcome in ("completed", "invalid"):
            store.update(trial, state=State.COMPLETED, message=message, is_invalid=outcome == "invalid")
            apply_retention(store, experiment)
            return f"The trial raised InvalidHP: {message}" if outcome == "invalid" else None
        # Whatever comes next starts from the newest checkpoint.
        store.update(trial, batches=next((checkpoint.batches for checkpoint in store.checkpoints(trial.id)), 0))
        if outcome == "paused":
            return message
        if outcome == "failed" and trial.restarts < limit:
            store.update(trial, restarts=trial.restarts + 1)
            return f"Attempt {attempt.number} failed, using restart {trial.restarts + 1} of {limit}. {message}"
        store.update(trial, state=State.ERROR, message=message)
        why = "a restart would not help" if outcome == "broken" else f"max_restarts ({limit}) is used up"
        return f"Attempt {attempt.number} failed, and {why}. {_first_line(message)}"


def _first_line(message: str | None) -> str:
    return (message or "").partition("\n")[0]


def _silent_outcome(exit_: Exit, was_killed: bool) -> tuple[Outcome, str]:
    """For a worker that left no word."""
    if was_killed:
        return "paused", "The worker was killed on request."
    if not exit_.was_witnessed:
        return "paused", "The worker and the scheduler both went down, which spends no restart."
    if exit_.code is None:
        return "failed", "The worker died without saying why."
    if -exit_.code in (signal.SIGTERM, signal.SIGINT):
        return "paused", "The worker was asked to stop while it was starting, which spends no restart."
    return "failed", describe_exit("The worker", exit_.code)
