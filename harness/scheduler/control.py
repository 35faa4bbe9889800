"""The changes of state that a user may ask for. The scheduler carries them out."""

import contextlib
import dataclasses
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from harness.config.experiment import ExperimentConfig
from harness.config.loading import override_config
from harness.errors import HarnessError, InputError
from harness.locks import holding
from harness.scheduler.home import MARKER
from harness.scheduler.launch import Launch
from harness.scheduler.sampling import sample_hyperparameters
from harness.scheduler.store.records import BUSY, ENDED, ExperimentRecord, State, TrialRecord
from harness.scheduler.store.store import Store
from harness.scheduler.submission import checked_storage, storage_folder

_RESUMABLE = (State.ACTIVE, State.STOPPING_PAUSED, State.PAUSED)


def _refusal(experiment: ExperimentRecord, verb: str, fix: str = "") -> InputError:
    state = "queued or running" if experiment.state is State.ACTIVE else experiment.state
    return InputError(f"Cannot {verb} experiment {experiment.id}: it is {state}. {fix}".strip())


def pause(store: Store, experiment_id: int) -> None:
    with store.transaction():
        experiment = store.experiment(experiment_id)
        if experiment.state not in _RESUMABLE:
            raise _refusal(experiment, "pause")
        if experiment.state is State.ACTIVE:
            store.update(experiment, state=State.STOPPING_PAUSED)


def activate(store: Store, experiment_id: int) -> None:
    launch = Launch.from_this_process(store.experiment(experiment_id).config)
    with store.transaction():
        experiment = store.experiment(experiment_id)
        if experiment.state not in _RESUMABLE:
            raise _refusal(experiment, "activate", f"Use `harness experiment continue {experiment_id}`.")
        store.update(experiment, state=State.ACTIVE, in_foreground=False, launch=_renewed(experiment, launch))


def stop(store: Store, experiment_id: int, kill: bool) -> None:
    with store.transaction():
        experiment = store.experiment(experiment_id)
        if experiment.state is State.CANCELED or experiment.state is State.STOPPING_KILLED:
            return
        if experiment.state not in (*BUSY, State.PAUSED):
            raise _refusal(experiment, "kill" if kill else "cancel")
        store.update(experiment, state=State.STOPPING_KILLED if kill else State.STOPPING_CANCELED)


@contextlib.contextmanager
def in_foreground(store: Store, experiment_id: int, launch: Launch) -> Iterator[None]:
    """Have an experiment run for as long as this process follows it. One that runs in the background stays there."""
    with holding(store.home.followers_lock(experiment_id), shared=True):
        with store.transaction():
            experiment = store.experiment(experiment_id)
            if experiment.state is State.ERROR:
                _reopen_trials(store, experiment.id, experiment.config)
            if experiment.state in (*_RESUMABLE, State.ERROR):
                follows = experiment.in_foreground or experiment.state is not State.ACTIVE
                store.update(experiment, state=State.ACTIVE, in_foreground=follows, launch=launch, ended_at=None)
        try:
            yield
        except HarnessError:  # the scheduler has failed, so it cannot do the pausing
            _ask_workers_to_stop(store, experiment_id)
            raise


def _ask_workers_to_stop(store: Store, experiment_id: int) -> None:
    with contextlib.suppress(OSError, InputError):
        for trial in store.trials(experiment_id) if store.experiment(experiment_id).in_foreground else ():
            for attempt in store.attempts(trial.id)[-1:]:
                store.home.attempt(experiment_id, trial.id, attempt.number).request_stop()


def continue_(store: Store, experiment_id: int, overrides: Sequence[str]) -> None:
    wanted = override_config(store.experiment(experiment_id).config, overrides)
    launch = Launch.from_this_process(wanted)  # may be slow, so not inside the transaction
    with store.transaction():
        experiment = store.experiment(experiment_id)
        if experiment.state not in (*ENDED, State.PAUSED):
            raise _refusal(experiment, "continue", f"Wait for it, or use `harness experiment pause {experiment_id}`.")
        config = override_config(experiment.config, overrides)
        if config.reproducibility != experiment.config.reproducibility:
            raise InputError(
                "reproducibility.experiment_seed cannot change in a continued experiment. Create a new one."
            )
        for trial in store.trials(experiment_id):
            _check_can_continue(store, experiment, trial, config)
        config_path, storage = Path(experiment.config_path), experiment.storage
        if checked_storage(config, config_path) != (Path(storage).parent if storage else None):
            storage = storage_folder(config, config_path, experiment_id)
        _reopen_trials(store, experiment_id, config)
        changes: dict[str, Any] = {"config": config, "storage": storage, "launch": _renewed(experiment, launch)}
        store.update(experiment, state=State.ACTIVE, in_foreground=False, ended_at=None, **changes)


def delete(store: Store, experiment_id: int) -> None:
    with store.transaction():
        experiment = store.experiment(experiment_id)
        if experiment.state in BUSY:
            raise _refusal(experiment, "delete", f"Stop it first: `harness experiment kill {experiment_id}`.")
        ours = {store.path_of(c) for trial in store.trials(experiment_id) for c in store.checkpoints(trial.id)}
        for path, other in store.needed_as_starts().items():
            if path in ours:
                raise InputError(f"Experiment {other} has yet to start from {path}. Let it run, or delete it first.")
        store.update(experiment, state=State.DELETING)  # the record goes last, so a second try finds the rest
    attempts = [attempt for trial in store.trials(experiment_id) for attempt in store.attempts(trial.id)]
    in_storage = {store.storage_of(attempt).folder.parent for attempt in attempts}
    for folder in (*(f for f in in_storage if (f / MARKER).exists()), store.home.experiment(experiment_id)):
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(folder)
    store.execute("DELETE FROM experiments WHERE id = ?", experiment_id)


def _renewed(experiment: ExperimentRecord, launch: Launch) -> Launch:
    """Another shell may have a new token, and may lack a variable that the trial was submitted with."""
    return dataclasses.replace(launch, environment=experiment.launch.environment | launch.environment)


def _reopen_trials(store: Store, experiment_id: int, config: ExperimentConfig) -> None:
    for trial in store.trials(experiment_id):
        hparams = sample_hyperparameters(config, trial.seed)
        store.update(trial, state=State.ACTIVE, restarts=0, message=None, hparams=hparams)


def _check_can_continue(
    store: Store, experiment: ExperimentRecord, trial: TrialRecord, config: ExperimentConfig
) -> None:
    if any(attempt.outcome == "invalid" for attempt in store.attempts(trial.id)):
        raise InputError(f"Trial {trial.id} rejected its hyperparameters ({trial.message}). Create a new experiment.")
    checkpoints = store.checkpoints(trial.id)
    is_completed = trial.state is State.COMPLETED
    if is_completed and not checkpoints:
        raise InputError(f"Trial {trial.id} has no checkpoint left to continue from. Create a new experiment.")
    batch_size = sample_hyperparameters(config, trial.seed).get("global_batch_size")
    total = config.searcher.max_length.in_batches(batch_size, trial.epoch_length)
    if total is None or not checkpoints:
        return
    reached = max(trial.batches, trial.total_batches or 0) if is_completed else checkpoints[0].batches
    if total <= reached and (is_completed or config.searcher.max_length != experiment.config.searcher.max_length):
        raise InputError(
            f"searcher.max_length is {total} batches, and trial {trial.id} needs more than {reached} to go on. "
            f"Give it more, as in --config searcher.max_length.batches={2 * max(reached, 1)}."
        )
