"""The checkpoint that a config's `searcher.source_*` key names."""

from pathlib import Path

from harness.config.experiment import ExperimentConfig
from harness.errors import InputError
from harness.scheduler.store.store import Store


def source_path(store: Store, config: ExperimentConfig, config_path: Path) -> Path:
    searcher = config.searcher
    if searcher.source_trial_id is not None:
        for checkpoint in store.checkpoints(store.trial(searcher.source_trial_id).id):
            return store.path_of(checkpoint)
        raise InputError(f"searcher.source_trial_id: trial {searcher.source_trial_id} has no checkpoint. Name another.")
    uuid = searcher.source_checkpoint_uuid or ""
    if recorded := store.checkpoint(uuid):
        return store.path_of(recorded)
    # Where Determined keeps its checkpoints.
    storage = config.checkpoint_storage.folder(relative_to=config_path.parent)
    if storage is not None and (storage / uuid).is_dir():
        return storage / uuid
    raise InputError(
        f"searcher.source_checkpoint_uuid: {uuid} is neither in `harness checkpoint list` nor a folder in "
        "checkpoint_storage. For a checkpoint elsewhere, use --warm-start PATH."
    )
