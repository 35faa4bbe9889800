"""An experiment's place in `checkpoint_storage`, and the variables with which it reaches an object store."""

import contextlib
import dataclasses
import sys
import uuid
from pathlib import Path

from harness.checkpoint.errors import StorageError
from harness.checkpoint.stores.local import Storage
from harness.checkpoint.stores.remote import Remote, Runner, StoreUnreachable, is_url, parent_location
from harness.config.experiment import ExperimentConfig
from harness.errors import InputError
from harness.executors.base import own_variables
from harness.executors.registry import EXECUTORS
from harness.policy.slots import gpus_of
from harness.records import ExperimentRecord, Launch
from harness.store.store import Store
from harness.system.disks import make_marked_folder
from harness.system.files import make_folder_durably


def runner_for(config: ExperimentConfig, launch: Launch) -> Runner:
    on_gpu = bool(gpus_of(launch.slots))
    variables = launch.environment | config.environment.variables(on_gpu)
    return Runner(launch.python, variables, patience=config.checkpoint_storage.retry_seconds)


def renewed(launch: Launch) -> Launch:
    """Return the launch with this process's Python and variables, which may have a newer token."""
    return dataclasses.replace(launch, python=sys.executable, environment=own_variables()).over(launch)


def forget_shell_variables(store: Store) -> None:
    """Drop the submitter's variables from each experiment that can no longer need them."""
    with store.transaction():
        for experiment in store.experiments_done_with_their_variables():
            for trial in store.trials(experiment.id):
                for attempt in store.attempts(trial.id):
                    EXECUTORS[attempt.executor].forget_variables(store.folder_of(attempt))
            store.update(experiment, launch=experiment.launch.without_shell_variables())


def checked_root(config: ExperimentConfig, config_path: Path, launch: Launch) -> str | None:
    """Return the storage's path or URL, once that is known to be writable. None stands for the home."""
    settings = config.checkpoint_storage
    try:
        if settings.url is not None:
            runner_for(config, launch).run("check", Remote(url=settings.url, access=settings.access()))
            return settings.url
        root = settings.folder(relative_to=config_path.parent)
        if root is not None:
            storage = Storage(root)
            with storage.explaining():
                make_folder_durably(root)
            storage.check_writable()
    except StoreUnreachable as error:
        raise InputError(f"checkpoint_storage: {error}. Check its name, its address and the credentials.") from None
    except (StorageError, RuntimeError) as error:  # pathlib raises RuntimeError for `~nobody` or a link loop.
        raise InputError(f"checkpoint_storage: {error}") from None
    return None if root is None else str(root)


def settle_folder(store: Store, experiment: ExperimentRecord, config: ExperimentConfig, root: str | None) -> None:
    """Give the experiment a folder under `root`, unless it has one. Its name is random, as homes may share storage."""
    folder = experiment.storage
    if root != (folder and parent_location(folder)):
        folder = root and f"{root}/experiment-{experiment.id}-{uuid.uuid4().hex[:8]}"
        store.update(experiment, storage=folder)
    if folder and is_url(folder):
        store.set_remote(experiment.id, folder, config.checkpoint_storage.access())
    make_folder_if_unused(store, store.experiment(experiment.id))


def make_folder_if_unused(store: Store, experiment: ExperimentRecord) -> None:
    """Make the folder of a new or reopened experiment. One that should hold checkpoints has to come back by itself."""
    folder = experiment.storage
    kept = store.experiment_checkpoints(experiment.id)
    if folder and not is_url(folder) and not any(store.path_of(each).is_relative_to(folder) for each in kept):
        with contextlib.suppress(OSError):  # The scheduler then waits for the disk, and says why.
            make_marked_folder(Path(folder))
