"""Records the end of an attempt, and what `harness.policy.restarts` says follows for its trial."""

import contextlib
import time

from harness.config.placeholders import searched_but_not_passed, unread_message
from harness.executors.base import Exit
from harness.policy.lifecycle import Action
from harness.policy.restarts import Evidence, NextStep, decide, ending_of
from harness.protocol.attempt_folder import Mark
from harness.protocol.events import FAILURES, Ended
from harness.protocol.side_files.usage import usage_of
from harness.protocol.spec import AttemptSpec
from harness.protocol.version import VERSION
from harness.records import AttemptRecord, ExperimentRecord, State, TrialRecord
from harness.scheduler.checkpoint_gc import apply_retention
from harness.scheduler.forks import departure_from_the_parent
from harness.scheduler.outages import outage_for
from harness.store.database import timestamp
from harness.store.store import Store


def end_attempt(store: Store, attempt: AttemptRecord, exit_: Exit) -> str | None:
    """Record the end, and return a line for the trial's log if there is something to say."""
    spec = None
    with contextlib.suppress(FileNotFoundError, ValueError):  # it never started, or a power cut has emptied its spec
        spec = AttemptSpec.read(store.folder_of(attempt).spec)
    predates_upgrade, trunk_until = (spec.version < VERSION, spec.trunk_until) if spec else (False, None)
    # A job that has gone on by itself has already judged this attempt.
    needs_an_excuse = attempt.outcome in (None, *FAILURES) and not exit_.has_successor
    outage = outage_for(store, store.experiment_of(attempt.trial_id)) if needs_an_excuse else None
    with store.transaction():
        note = record_outcome(store, attempt, exit_.ending, trunk_until, predates_upgrade, outage)
        trial, experiment = store.trial(attempt.trial_id), store.experiment_of(attempt.trial_id)
        if outcome := store.attempts(trial.id)[-1].outcome:
            store.folder_of(attempt).note_outcome(outcome)
        if exit_.has_successor:
            names = "executor", "slots", "storage", "asked_to_stop_at", "code_version"
            store.add_attempt(trial.id, attempt.number + 1, **{name: getattr(attempt, name) for name in names})
        apply_retention(store, experiment, [trial])
        if exit_.why_paused and trial.state is State.ACTIVE and experiment.state is State.ACTIVE:
            store.transition(experiment, Action.PAUSE)
            return exit_.why_paused
        return note


def record_outcome(
    store: Store,
    attempt: AttemptRecord,
    observed: Ended,
    trunk_until: int | None,
    predates_upgrade: bool = False,
    outage: str | None = None,
) -> str | None:
    trial, experiment = store.trial(attempt.trial_id), store.experiment_of(attempt.trial_id)
    saved = next((checkpoint.batches for checkpoint in store.checkpoints(trial.id)), 0)
    ending = ending_of(
        Evidence(
            reported=Ended(attempt.outcome, attempt.message, attempt.fault) if attempt.outcome else None,
            observed=observed,
            was_killed=experiment.state is State.STOPPING_KILLED or trial.state is State.CANCELED,
            predates_upgrade=predates_upgrade,
            missing_metric=_missing_metric(store, experiment, trial),
            # A worker from before the upgrade has left no mark.
            unread_hyperparameters=None if predates_upgrade else _unread_hyperparameters(store, experiment, trial),
            trunk=None if trunk_until is None else (trunk_until, saved),
            outage=outage,
        )
    )
    ended_at = attempt.ended_at or timestamp()
    values = {"outcome": ending.outcome, "message": ending.message, "fault": ending.fault}
    store.update(attempt, is_running=False, ended_at=ended_at, usage=usage_of(store.folder_of(attempt)), **values)
    if trunk_until is not None and (departure := departure_from_the_parent(store, experiment, trial)):
        store.update(attempt, nondeterminism=departure)
    if trial.state is not State.ACTIVE:
        return ending.message
    decision = decide(attempt.number, ending, trial.restart_state, saved, experiment.config)
    restarts = trial.restarts + (decision.step is NextStep.RESTART)
    restart_at = time.time() + decision.delay if decision.delay else 0
    store.update(trial, restart_state=decision.state, restarts=restarts, restart_at=restart_at)
    match decision.step:
        case NextStep.COMPLETE:
            is_invalid = ending.outcome == "invalid"
            store.transition(trial, Action.COMPLETE, message=ending.message, is_invalid=is_invalid, ended_at=ended_at)
        case NextStep.FAIL | NextStep.DIVERGE:
            has_diverged = decision.step is NextStep.DIVERGE
            store.transition(
                trial, Action.FAIL, batches=saved, message=ending.message, has_diverged=has_diverged, ended_at=ended_at
            )
        case step if step is not NextStep.WAIT:
            store.update(trial, batches=saved)
    return decision.note


def _missing_metric(store: Store, experiment: ExperimentRecord, trial: TrialRecord) -> str | None:
    """Return why a search cannot rank a script without its metric. A trial class fails at its first validation."""
    searcher, is_a_script = experiment.config.searcher, experiment.config.entry.is_a_command
    if not (searcher.is_a_search and is_a_script) or store.best_validation(trial.id, searcher):
        return None
    names = {
        group: {name for row in store.metrics(trial.id, group) for name in row.metrics}
        for group in store.metric_groups(trial.id)
    }
    reported = "; ".join(f"{sorted(each)} for {group}" for group, each in names.items() if each) or "nothing"
    return (
        f"{searcher.missing_metric_prefix} the script ended without a validation that has it as a number, so the "
        f"search cannot rank it. It reported {reported}. Name one of its validation metrics, or call "
        f"harness.report({{{searcher.metric!r}: value}})."
    )


def _unread_hyperparameters(store: Store, experiment: ExperimentRecord, trial: TrialRecord) -> str | None:
    config = experiment.config
    if not config.searcher.is_a_search or not config.entry.is_a_command:
        return None
    names = searched_but_not_passed(config.entrypoint, config.hyperparameters)
    folders = map(store.folder_of, store.attempts(trial.id))
    has_read = any(folder.was_done(Mark.READS_HYPERPARAMETERS) for folder in folders)
    return unread_message(names) if names and not has_read else None
