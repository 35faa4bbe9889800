"""The commands that delete checkpoints and experiments."""

import contextlib
import shutil
from collections.abc import Sequence
from pathlib import Path

from harness.checkpoint.stores.remote import StoreUnreachable, is_url, parent_location
from harness.errors import HarnessError, InputError, cause_of
from harness.policy.lifecycle import Action
from harness.records import CheckpointState, ExperimentRecord, State
from harness.scheduler.checkpoint_gc import collect_now
from harness.scheduler.experiment_storage import runner_for
from harness.scheduler.launch_variables import renewed
from harness.service.queries.checkpoints import record_of
from harness.store.store import Store
from harness.system.disks import MARKER
from harness.system.files import has_appeared, uncached


def delete_checkpoints(store: Store, uuids: Sequence[str]) -> list[str]:
    """Delete the checkpoints. Return a note on each whose files stay."""
    with store.transaction():
        checkpoints = [record_of(store, each) for each in uuids]
        for checkpoint in checkpoints:
            trial = store.trial(checkpoint.trial_id)
            if trial.state is State.ACTIVE and store.checkpoints(trial.id)[:1] == [checkpoint]:
                raise InputError(f"Trial {trial.id} resumes from {checkpoint.uuid}. Let it end, or kill it first.")
            if other := store.needed_as_starts().get(store.path_of(checkpoint)):
                raise InputError(f"Experiment {other} has yet to start from {checkpoint.uuid}. Let it run first.")
            if checkpoint.state is not CheckpointState.DELETED:
                store.update(checkpoint, state=CheckpointState.DELETING)
    collect_now(store, {each.trial_id for each in checkpoints})
    return [_why_left_alone(store.location_of(each)) for each in checkpoints if store.home.has_borrowed(each.storage)]


def delete_experiment(store: Store, experiment_id: int) -> list[str]:
    """Delete the experiment. Return a note on each folder that stays, or may."""
    with store.transaction():
        experiment = store.experiment(experiment_id)
        store.transition(experiment, Action.DELETE)
        ours = set(map(store.path_of, store.experiment_checkpoints(experiment_id)))
        for path, other in store.needed_as_starts().items():
            if path in ours:
                raise InputError(f"Experiment {other} has yet to start from {path}. Let it run, or delete it first.")
    _delete_from_object_stores(store, experiment)
    attempts = [attempt for trial in store.trials(experiment_id) for attempt in store.attempts(trial.id)]
    borrowed = {parent_location(each.storage) for each in attempts if store.home.has_borrowed(each.storage)}
    in_storage = {store.storage_of(attempt).folder.parent for attempt in attempts if not is_url(attempt.storage)}
    if experiment.storage and not is_url(experiment.storage):  # A fork has a checkpoint there before any attempt.
        in_storage.add(Path(experiment.storage))
    own = sorted(
        each
        for each in in_storage
        if str(each) not in borrowed and not each.is_relative_to(store.home.experiment(experiment_id))
    )
    folders = [folder for folder in own if has_appeared(folder / MARKER)]
    notes = [*map(_why_left_alone, sorted(borrowed)), *(_why_not_found(each) for each in own if each not in folders)]
    if experiment.start and experiment.start.url:
        folders += [each for each in Path(experiment.start.path).parents if each.parent == store.home.downloads]
    for folder in (*folders, store.home.prepared_downloads / str(experiment_id), store.home.experiment(experiment_id)):
        _remove(folder)
    store.delete_experiment(experiment_id)  # The record goes last, so that a retry finds what is left.
    return notes


def _remove(folder: Path) -> None:
    """Remove the folder. Its marker goes after its subfolders, so that a retry still knows it for ours."""
    try:
        with contextlib.suppress(FileNotFoundError):
            for entry in list(uncached(folder).iterdir()):
                if entry.is_dir() and not entry.is_symlink():
                    shutil.rmtree(entry)
            shutil.rmtree(folder)
    except OSError as error:
        raise HarnessError(
            f"Cannot delete {folder}: {cause_of(error)}. Make it writable, and delete the experiment again."
        ) from None


def _why_left_alone(borrowed: str) -> str:
    return f"{borrowed} is left alone, since the home that this one was copied from may use it."


def _why_not_found(folder: Path) -> str:
    return f"{folder} is not there, so nothing in it was deleted. If its disk is not mounted, remove it once it is."


def _delete_from_object_stores(store: Store, experiment: ExperimentRecord) -> None:
    for remote in store.remotes():
        if remote.experiment_id == experiment.id and not store.home.has_borrowed(remote.url):
            try:
                runner_for(experiment.config, renewed(experiment.launch)).run("delete", store.remote(remote.url))
            except StoreUnreachable as error:
                raise HarnessError(f"{error}. Delete the experiment again once the store is back.") from None
