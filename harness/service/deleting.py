"""The commands that delete checkpoints and experiments."""

import contextlib
import shutil
from collections.abc import Sequence
from pathlib import Path

from harness.checkpoint.stores.remote import StoreUnreachable, is_url
from harness.errors import HarnessError, InputError
from harness.policy.lifecycle import Action
from harness.records import CheckpointState, ExperimentRecord, State
from harness.scheduler.checkpoint_gc import collect_now
from harness.scheduler.experiment_storage import renewed, runner_for
from harness.service.downloads import kept_checkpoint
from harness.store.store import Store
from harness.system.disks import MARKER
from harness.system.files import has_appeared, uncached


def delete_checkpoints(store: Store, uuids: Sequence[str]) -> list[str]:
    """Delete the checkpoints. Return those whose files stay, as they belong to the home this one was copied from."""
    with store.transaction():
        checkpoints = [kept_checkpoint(store, each) for each in uuids]
        for checkpoint in checkpoints:
            trial = store.trial(checkpoint.trial_id)
            if trial.state is State.ACTIVE and store.checkpoints(trial.id)[0] == checkpoint:
                raise InputError(f"Trial {trial.id} resumes from {checkpoint.uuid}. Let it end, or kill it first.")
            if other := store.needed_as_starts().get(store.path_of(checkpoint)):
                raise InputError(f"Experiment {other} has yet to start from {checkpoint.uuid}. Let it run first.")
            store.update(checkpoint, state=CheckpointState.DELETING)
    collect_now(store)
    return [store.location_of(each) for each in checkpoints if store.home.has_borrowed(each.storage)]


def delete_experiment(store: Store, experiment_id: int) -> list[str]:
    """Delete the experiment. Return the folders that stay, as they belong to the home this one was copied from."""
    with store.transaction():
        experiment = store.experiment(experiment_id)
        store.transition(experiment, Action.DELETE)
        ours = set(map(store.path_of, store.experiment_checkpoints(experiment_id)))
        for path, other in store.needed_as_starts().items():
            if path in ours:
                raise InputError(f"Experiment {other} has yet to start from {path}. Let it run, or delete it first.")
    _delete_from_object_stores(store, experiment)
    attempts = [attempt for trial in store.trials(experiment_id) for attempt in store.attempts(trial.id)]
    borrowed = {each.storage.rpartition("/")[0] for each in attempts if store.home.has_borrowed(each.storage)}
    in_storage = {store.storage_of(attempt).folder.parent for attempt in attempts if not is_url(attempt.storage)}
    if experiment.storage and not is_url(experiment.storage):  # A fork has a checkpoint there before any attempt.
        in_storage.add(Path(experiment.storage))
    folders = [folder for folder in in_storage if has_appeared(folder / MARKER) and str(folder) not in borrowed]
    if experiment.start and experiment.start.url:
        folders += [each for each in Path(experiment.start.path).parents if each.parent == store.home.downloads]
    for folder in (*folders, store.home.prepared_downloads / str(experiment_id), store.home.experiment(experiment_id)):
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(uncached(folder))
    store.delete_experiment(experiment_id)  # The record goes last, so that a retry finds what is left.
    return sorted(borrowed)


def why_left_alone(borrowed: str) -> str:
    return f"{borrowed} is left alone, since the home that this one was copied from may use it."


def _delete_from_object_stores(store: Store, experiment: ExperimentRecord) -> None:
    for remote in store.remotes():
        if remote.experiment_id == experiment.id and not store.home.has_borrowed(remote.url):
            try:
                runner_for(experiment.config, renewed(experiment.launch)).run("delete", store.remote(remote.url))
            except StoreUnreachable as error:
                raise HarnessError(f"{error}. Delete the experiment again once the store is back.") from None
