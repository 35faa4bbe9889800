"""An experiment's place in `checkpoint_storage`, on a disk or an object store."""

import contextlib
import uuid
from pathlib import Path

from harness.checkpoint.errors import StorageError
from harness.checkpoint.stores.local import Storage
from harness.checkpoint.stores.remote import Remote, Runner, StoreUnreachable, is_url, parent_location
from harness.config.experiment import ExperimentConfig
from harness.errors import InputError
from harness.records import ExperimentRecord, Launch
from harness.scheduler.launch_variables import variables_of
from harness.store.store import Store
from harness.system.disks import make_marked_folder
from harness.system.files import make_folder_durably


def runner_for(config: ExperimentConfig, launch: Launch) -> Runner:
    return Runner(launch.python, variables_of(config, launch), patience=config.checkpoint_storage.retry_seconds)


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
