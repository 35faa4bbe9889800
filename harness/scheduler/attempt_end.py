"""Records the end of an attempt, and what `harness.policy.restarts` says follows for its trial."""

import contextlib

from harness.executors.base import Exit
from harness.policy.lifecycle import Action
from harness.policy.restarts import Evidence, NextStep, ending_of, log_line, next_step
from harness.protocol.events import Ended
from harness.protocol.spec import AttemptSpec
from harness.protocol.version import VERSION
from harness.records import AttemptRecord, ExperimentRecord, State, TrialRecord
from harness.scheduler.checkpoint_gc import apply_retention
from harness.store.database import timestamp
from harness.store.store import Store


def end_attempt(store: Store, attempt: AttemptRecord, exit_: Exit) -> str | None:
    """Record the end, and return a line for the trial's log if there is something to say."""
    predates_upgrade = False
    with contextlib.suppress(FileNotFoundError, ValueError):  # it never started, or a power cut has emptied its spec
        predates_upgrade = AttemptSpec.read(store.folder_of(attempt).spec).version < VERSION
    with store.transaction():
        note = record_outcome(store, attempt, exit_.ending, predates_upgrade)
        trial, experiment = store.trial(attempt.trial_id), store.experiment_of(attempt.trial_id)
        if exit_.has_successor:
            carried = {name: getattr(attempt, name) for name in ("executor", "slots", "storage", "asked_to_stop_at")}
            store.add_attempt(trial.id, attempt.number + 1, **carried)
        if trial.state is State.COMPLETED:
            apply_retention(store, experiment, [trial])
        if exit_.why_paused and trial.state is State.ACTIVE and experiment.state is State.ACTIVE:
            store.transition(experiment, Action.PAUSE)
            return exit_.why_paused
        return note


def record_outcome(store: Store, attempt: AttemptRecord, observed: Ended, predates_upgrade: bool = False) -> str | None:
    trial, experiment = store.trial(attempt.trial_id), store.experiment_of(attempt.trial_id)
    ending = ending_of(
        Evidence(
            reported=Ended(attempt.outcome, attempt.message) if attempt.outcome else None,
            observed=observed,
            was_killed=experiment.state is State.STOPPING_KILLED or trial.state is State.CANCELED,
            predates_upgrade=predates_upgrade,
            missing_metric=_missing_metric(store, experiment, trial),
        )
    )
    ended_at = attempt.ended_at or timestamp()
    store.update(attempt, is_running=False, outcome=ending.outcome, message=ending.message, ended_at=ended_at)
    if trial.state is not State.ACTIVE:
        return ending.message
    max_restarts = experiment.config.max_restarts
    newest_saved = next((checkpoint.batches for checkpoint in store.checkpoints(trial.id)), 0)
    match next_step(ending.outcome, max_restarts - trial.restarts):
        case NextStep.COMPLETE:
            is_invalid = ending.outcome == "invalid"
            store.transition(trial, Action.COMPLETE, message=ending.message, is_invalid=is_invalid, ended_at=ended_at)
        case NextStep.RESUME:
            store.update(trial, batches=newest_saved)
        case NextStep.RESTART:
            store.update(trial, batches=newest_saved, restarts=trial.restarts + 1)
        case NextStep.FAIL:
            store.transition(trial, Action.FAIL, batches=newest_saved, message=ending.message, ended_at=ended_at)
    return log_line(ending, attempt.number, trial.restarts, max_restarts)


def _missing_metric(store: Store, experiment: ExperimentRecord, trial: TrialRecord) -> str | None:
    """Return why a search cannot rank a script without its metric. A trial class fails at its first validation."""
    searcher, is_a_script = experiment.config.searcher, experiment.config.entry.trial_class is None
    if not (searcher.is_a_search and is_a_script) or store.best_validation(trial.id, searcher):
        return None
    names = {
        group: {name for row in store.metrics(trial.id, group) for name in row.metrics}
        for group in store.metric_groups(trial.id)
    }
    reported = "; ".join(f"{sorted(each)} for {group}" for group, each in names.items() if each) or "nothing"
    return (
        f"{searcher.missing_metric_prefix} the script ended without a validation that has it as a number, so the "
        f"search cannot rank it. It reported {reported}. Inside `with determined.core.init() as core:`, call "
        f"core.train.report_validation_metrics(step, {{{searcher.metric!r}: value}})."
    )
