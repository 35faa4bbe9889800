"""What the end of an attempt means for its trial."""

from harness.executors.base import Exit
from harness.policy.retention import apply_retention, best_validation
from harness.protocol.events import Ended
from harness.records import AttemptRecord, ExperimentRecord, State, TrialRecord
from harness.store.store import Store


def end_attempt(store: Store, attempt: AttemptRecord, exit_: Exit) -> str | None:
    """Record it, and return a line for the trial's log if there is something to say."""
    with store.transaction():
        note = record_outcome(store, attempt, exit_.ending)
        trial = store.trial(attempt.trial_id)
        if exit_.has_successor:
            carried = {name: getattr(attempt, name) for name in ("trial_id", "slot", "storage", "asked_to_stop_at")}
            store.insert(AttemptRecord, number=attempt.number + 1, is_running=True, **carried)
        experiment = store.experiment(trial.experiment_id)
        if trial.state is State.COMPLETED:
            apply_retention(store, experiment, [trial])
        if exit_.why_paused and trial.state is State.ACTIVE and experiment.state is State.ACTIVE:
            store.update(experiment, state=State.STOPPING_PAUSED)
            return exit_.why_paused
        return note


def record_outcome(store: Store, attempt: AttemptRecord, silent: Ended) -> str | None:
    trial = store.trial(attempt.trial_id)
    experiment = store.experiment(trial.experiment_id)
    if experiment.state is State.STOPPING_KILLED or trial.state is State.CANCELED:
        silent = Ended("paused", "The worker was killed on request.")
    outcome, message = (
        (silent.outcome, silent.message) if attempt.outcome is None else (attempt.outcome, attempt.message)
    )
    if outcome == "completed" and (fault := _lack_of_the_metric(store, experiment, trial)):
        outcome, message = "broken", fault
    store.update(attempt, is_running=False, outcome=outcome, message=message)
    if outcome == "held" or trial.state is not State.ACTIVE:
        return message
    if outcome in ("completed", "invalid"):
        store.update(trial, state=State.COMPLETED, message=message, is_invalid=outcome == "invalid")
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


def _lack_of_the_metric(store: Store, experiment: ExperimentRecord, trial: TrialRecord) -> str | None:
    """A search cannot rank a script that ends without its metric. A trial class fails at its first validation."""
    searcher, is_a_script = experiment.config.searcher, experiment.config.entry.trial_class is None
    if not (searcher.is_a_search and is_a_script) or best_validation(store, trial, searcher):
        return None
    names = {
        group: {name for row in store.metrics(trial.id, group) for name in row.metrics}
        for group in store.metric_groups(trial.id)
    }
    reported = "; ".join(f"{sorted(each)} for {group}" for group, each in names.items() if each) or "nothing"
    return (
        f"{searcher.lack_of_its_metric} the script ended without a validation that has it as a number, so the search "
        f"cannot rank it. It reported {reported}. Inside `with determined.core.init() as core:`, call "
        f"core.train.report_validation_metrics(step, {{{searcher.metric!r}: value}})."
    )
