"""An experiment's place in `checkpoint_storage`, on a disk or an object store."""

import uuid
from pathlib import Path

from harness.checkpoint.errors import StorageError
from harness.checkpoint.stores.local import Storage
from harness.checkpoint.stores.remote import Remote, Runner, StoreUnreachable, is_url
from harness.config.experiment import ExperimentConfig
from harness.errors import InputError
from harness.records import ExperimentRecord
from harness.service.submit.environment import Launch, gpu_of
from harness.store.store import Store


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
