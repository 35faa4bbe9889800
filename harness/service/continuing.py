"""Reopens an experiment that has ended or is paused, perhaps with another config."""

import json
import math

from harness.config.experiment import ExperimentConfig
from harness.config.likely_mistakes import notes_on_overrides
from harness.config.sections.brackets import stops_once, with_the_brackets_of
from harness.config.sections.length import UNITS
from harness.errors import InputError
from harness.policy.search.progress import SearchProgress
from harness.policy.search.sampling import sample_hyperparameters
from harness.records import ExperimentRecord, State, TrialRecord
from harness.scheduler.searches.history import progress_of
from harness.store.store import Store


def reopen_trials(store: Store, experiment: ExperimentRecord, config: ExperimentConfig) -> None:
    """Make the trials active again. A search keeps its samples, and reopens completed trials only to lengthen them."""
    is_a_search, is_longer = config.searcher.is_a_search, _extent(config) != _extent(experiment.config)
    for trial in store.trials(experiment.id):
        goes_on = is_longer or trial.state is not State.COMPLETED or _regains_patience(store, experiment, trial, config)
        if not is_a_search or (not trial.is_invalid and goes_on):
            hparams = trial.hparams if is_a_search else sample_hyperparameters(config, trial.seed)
            store.reopen(trial, hparams=hparams)
            if is_longer:  # The trial's only rung was its old end, so that result no longer counts.
                store.forget_rung_entries(trial.id)


def reopen_rungs(store: Store, experiment: ExperimentRecord, config: ExperimentConfig) -> None:
    """Let the trials that a halving search has left behind compete again, since more trials make more places."""
    before, searcher = experiment.config.searcher, config.searcher
    if stops_once(searcher) or (searcher.max_trials or 0) <= (before.max_trials or 0):
        return
    progress = progress_of(store, experiment)
    for entry in store.rung_entries(experiment.id):
        trial = store.trial(entry.trial_id)
        if entry.goes_on is False and entry.rung < len(progress.rungs_of(trial)) - 1 and not trial.is_invalid:
            store.update(entry, goes_on=None)
            store.reopen(trial)


def _regains_patience(store: Store, experiment: ExperimentRecord, trial: TrialRecord, config: ExperimentConfig) -> bool:
    had_stopped = store.has_plateaued(trial.id, experiment.config.searcher) and trial.batches != trial.total_batches
    return had_stopped and not store.has_plateaued(trial.id, config.searcher)


def _extent(config: ExperimentConfig) -> tuple[object, ...]:
    return config.searcher.length, config.searcher.time_metric, config.searcher.max_time


def check_can_continue(store: Store, experiment: ExperimentRecord, config: ExperimentConfig) -> None:
    before, trials = experiment.config, store.trials(experiment.id)
    if config.reproducibility.experiment_seed != before.reproducibility.experiment_seed:
        raise InputError("reproducibility.experiment_seed cannot change in a continued experiment. Create a new one.")
    if config.runtime.linked_paths != before.runtime.linked_paths:
        raise InputError("runtime.linked_paths cannot change in a continued experiment. Create a new one.")
    if not (before.searcher.is_a_search or config.searcher.is_a_search):
        if trials[0].state is State.COMPLETED:
            check_has_patience_left(store, trials[0], config)
        _check_trial(store, experiment, trials[0], config)
        return
    progress = progress_of(store, experiment)
    _check_search_stays_the_same(before, config, progress)
    if _extent(config) != _extent(before):
        for trial in (trial for trial in trials if not trial.is_invalid):
            _check_trial(store, experiment, trial, config)
    elif not any(SearchProgress(config, trials).left_to_create()) and all(
        trial.state is State.COMPLETED and not _regains_patience(store, experiment, trial, config) for trial in trials
    ):
        levers = ["searcher.max_trials"] if config.searcher.max_trials else []
        if not progress.method.stops_early:
            levers.append("its length")
        raise InputError(f"Every trial of experiment {experiment.id} has completed. Raise {' or '.join(levers)}.")


def notes_on_continuing(store: Store, before: ExperimentRecord, config: ExperimentConfig) -> list[str]:
    notes = notes_on_overrides(before.config, config)
    runs_alike = all(getattr(config, key) == getattr(before.config, key) for key in ("entrypoint", "hyperparameters"))
    if _extent(config) != _extent(before.config) and runs_alike:
        attempts = (attempt for trial in store.trials(before.id) for attempt in store.attempts(trial.id)[-1:])
        if store.was_attached(list(attempts)):
            notes.append(
                "The script decides how long it trains, and the config's length can only end it sooner. To train past "
                f"its own end, give it other arguments: harness experiment continue {before.id} -- COMMAND"
            )
    return notes


def check_has_patience_left(
    store: Store, trial: TrialRecord, config: ExperimentConfig, at_batch: float = math.inf
) -> None:
    if store.has_plateaued(trial.id, config.searcher, at_batch):
        raise InputError(
            f"Trial {trial.id} would stop at once, since {config.searcher.plateau_message}. "
            "Raise searcher.patience, or add --config searcher.patience=null."
        )


def _check_search_stays_the_same(before: ExperimentConfig, config: ExperimentConfig, progress: SearchProgress) -> None:
    free = {"max_concurrent_trials", "max_trials", "patience", "min_delta"}
    if not progress.method.stops_early:
        free |= {"max_length", "max_time"}
    size = {"max_trials": config.searcher.max_trials}
    if progress.lacks_its_metric():
        free |= {"metric", "smaller_is_better"}
    old = dict(with_the_brackets_of(before.searcher, before.searcher.model_copy(update=size)))
    fixed = [f"searcher.{key}" for key, value in config.searcher if key not in free and value != old[key]]
    if json.dumps(config.hyperparameters) != json.dumps(before.hyperparameters):
        fixed.append("hyperparameters")
    if fixed:
        raise InputError(f"{fixed[0]} cannot change in a continued search. Create a new one.")


def _check_trial(store: Store, experiment: ExperimentRecord, trial: TrialRecord, config: ExperimentConfig) -> None:
    if trial.is_invalid:
        raise InputError(f"Trial {trial.id} rejected its hyperparameters ({trial.message}). Create a new experiment.")
    checkpoints = store.checkpoints(trial.id)
    is_completed = trial.state is State.COMPLETED
    if config.entry.is_a_command or config.searcher.length is None:
        return  # only the command knows how long it trains, and what it needs for that
    if is_completed and not checkpoints:
        raise InputError(f"Trial {trial.id} has no checkpoint left to continue from. Create a new experiment.")
    hparams = trial.hparams if config.searcher.is_a_search else sample_hyperparameters(config, trial.seed)
    batch_size = hparams.get("global_batch_size")
    total = config.searcher.length.in_batches(batch_size, trial.epoch_length)
    if total is None or not checkpoints:
        return
    reached = max(trial.batches, trial.total_batches or 0) if is_completed else checkpoints[0].batches
    if config.searcher.time_metric not in (None, *UNITS) or _regains_patience(store, experiment, trial, config):
        reached = trial.batches  # It may have ended long before its bound.
    if total <= reached and (is_completed or _extent(config) != _extent(experiment.config)):
        raise InputError(
            f"searcher.max_length is {total} batches, and trial {trial.id} needs more than {reached} to go on. "
            f"Give it more, as in --config searcher.max_length.batches={2 * max(reached, 1)}."
        )
