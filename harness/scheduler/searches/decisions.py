"""Carries a search's decisions into the store: new trials, promotions, and the end of those left behind."""

from pathlib import Path
from typing import Any

from harness.policy.lifecycle import Action
from harness.policy.search.methods import method_of
from harness.policy.search.progress import SearchProgress
from harness.policy.search.sampling import trial_seed
from harness.protocol.initial_checkpoint import InitialCheckpoint
from harness.records import ExperimentRecord, State, TrialRecord
from harness.scheduler import forks
from harness.scheduler.checkpoint_gc import apply_retention
from harness.scheduler.searches.history import SearchHistory
from harness.store.database import timestamp
from harness.store.store import Store


def create_trial(
    store: Store, experiment: ExperimentRecord, number: int, hparams: dict[str, Any] | None = None
) -> TrialRecord:
    """Record the trial with that number, by default with the hyperparameters that its search method gives it."""
    start = experiment.start or InitialCheckpoint()
    seed = trial_seed(experiment.config, number) if start.seed is None else start.seed
    columns: dict[str, Any] = {"seed": seed, "threads": start.threads, "parent_id": parent_of(store, start)}
    if experiment.fork:
        columns |= forks.columns_of_a_trial(store, experiment.fork)
    if hparams is None:
        hparams = hyperparameters_of(store, experiment, number, columns["seed"])
    with store.transaction():
        own = {"experiment_id": experiment.id, "number": number, "hparams": hparams, "created_at": timestamp()}
        trial = store.trial(store.insert(TrialRecord, state=State.ACTIVE, **own, **columns))
        if experiment.fork is not None:
            forks.inherit_reports(store, trial)
    return trial


def hyperparameters_of(store: Store, experiment: ExperimentRecord, number: int, seed: int) -> dict[str, Any]:
    config = experiment.config
    sample, repeat = divmod(number, config.searcher.repeats)
    if repeat and (first := store.numbered_trial(experiment.id, number - repeat)):
        return first.hparams
    return method_of(config).hyperparameters(
        sample, trial_seed(config, sample) if config.searcher.is_a_search else seed
    )


def parent_of(store: Store, start: InitialCheckpoint | None) -> int | None:
    """Return the trial of this home that saved the checkpoint, if one did."""
    checkpoint = store.checkpoint_in_any_state(Path(start.path).name) if start else None
    return checkpoint.trial_id if checkpoint else None


def decide(store: Store, experiment: ExperimentRecord, history: SearchHistory) -> SearchProgress:
    """Record the searcher's verdicts, and complete each stopped trial once it has saved what it was judged on."""
    with store.transaction():
        while decisions := (progress := history.progress(experiment)).decisions():
            for entry, goes_on in decisions.items():
                history.record(entry, goes_on)
        running = {attempt.trial_id for attempt in store.running_attempts()}
        stopped = [
            trial
            for trial in progress.trials
            if (held := progress.held_at(trial)) and held.goes_on is False
            if trial.id not in running and trial.batches >= held.batches
        ]
        for trial in stopped:
            store.transition(trial, Action.COMPLETE)
        if stopped:
            apply_retention(store, experiment, stopped)
        return history.progress(experiment) if stopped else progress
