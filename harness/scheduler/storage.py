"""An experiment's place in `checkpoint_storage`, on a disk or an object store, and copies of what is there."""

import contextlib
import os
import shutil
import uuid
from pathlib import Path

from harness.checkpoint.errors import CheckpointError, StorageError
from harness.checkpoint.manifest import MANIFEST_FILE, parse_manifest
from harness.checkpoint.remote.jobs import NotInStore, Remote, Runner, StoreUnreachable, is_url
from harness.checkpoint.storage import Storage
from harness.config.experiment import ExperimentConfig
from harness.errors import HarnessError, InputError
from harness.files import sync_tree
from harness.scheduler.launch import Launch, gpu_of
from harness.scheduler.store.records import ExperimentRecord
from harness.scheduler.store.store import Store


def runner_for(config: ExperimentConfig, launch: Launch) -> Runner:
    on_gpu = any(map(gpu_of, launch.slots))
    return Runner(launch.python, launch.environment | config.environment.variables(on_gpu))


def checked_root(config: ExperimentConfig, config_path: Path, launch: Launch) -> str | None:
    """Its path or URL, once that is known to be writable. None stands for the home."""
    settings = config.checkpoint_storage
    try:
        if settings.url is not None:
            runner_for(config, launch).run("check", Remote(url=settings.url, access=settings.access()))
            return settings.url
        root = settings.folder(relative_to=config_path.parent)
        if root is not None:
            Storage(root).check_writable()
    except StoreUnreachable as error:
        raise InputError(f"checkpoint_storage: {error}. Check its name, its address and the credentials.") from None
    except (StorageError, RuntimeError) as error:  # pathlib's, for `~nobody` or a loop of links
        raise InputError(f"checkpoint_storage: {error}") from None
    return None if root is None else str(root)


def settle_folder(store: Store, experiment: ExperimentRecord, config: ExperimentConfig, root: str | None) -> None:
    """Gives it a folder under `root`, unless it has one. Several homes may share a storage, so the id would not do."""
    folder = experiment.storage
    if root != (folder and folder.rpartition("/")[0]):
        folder = root and f"{root}/experiment-{experiment.id}-{uuid.uuid4().hex[:8]}"
        store.update(experiment, storage=folder)
    if folder and is_url(folder):
        sql = "INSERT OR REPLACE INTO remotes (experiment_id, url, access) VALUES (?, ?, ?)"
        store.execute(sql, experiment.id, folder, config.checkpoint_storage.access())


def copy_out(store: Store, checkpoint_uuid: str, target: Path) -> Path:
    """`target` appears only once it is whole. One that has this very checkpoint is left as it is."""
    target = target.expanduser().absolute()
    with contextlib.suppress(OSError, CheckpointError):
        if parse_manifest((target / MANIFEST_FILE).read_bytes(), target).uuid == checkpoint_uuid:
            return target
    if os.path.lexists(target):
        raise InputError(f"{target} already exists. Remove it, or choose another folder.")
    if (checkpoint := store.checkpoint(checkpoint_uuid)) is None:
        raise InputError(f"Checkpoint {checkpoint_uuid} is no longer kept. Choose one from `harness checkpoint list`.")
    experiment = store.experiment(store.trial(checkpoint.trial_id).experiment_id)
    location, partial = store.location_of(checkpoint), target.with_name(f"{uuid.uuid4().hex[:8]}.partial")
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        if is_url(location):
            runner = runner_for(experiment.config, experiment.launch.renewed())
            runner.run("download", store.remote(location), str(partial))
        else:
            shutil.copytree(location, partial)
            sync_tree(partial)
        if store.checkpoint(checkpoint.uuid) is None:  # so the copy may have met its deletion
            raise FileNotFoundError
        return partial.rename(target)
    except (NotInStore, FileNotFoundError, shutil.Error):
        raise HarnessError(f"{location} is gone or incomplete. If retention has just replaced it, try again.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
