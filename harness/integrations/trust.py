"""Which checkpoints this home's own trials wrote. Only their code and pickles run without being asked for."""

import contextlib
import filecmp
from dataclasses import dataclass
from pathlib import Path

from harness.checkpoint.format.manifest import CODE_FILE
from harness.checkpoint.stores.local import is_uuid
from harness.config.experiment import ExperimentConfig
from harness.service.connection import checked_store
from harness.snapshots.snapshot import SnapshotFolder
from harness.snapshots.working_folder import WorkingFolder
from harness.store.home import Home


@dataclass(frozen=True)
class OwnCode:
    """What the home has of a checkpoint's trial, beyond what may travel in a checkpoint."""

    folders: list[Path]
    config: ExperimentConfig | None = None
    hparams: dict[str, object] | None = None


def is_own_checkpoint(path: Path) -> bool:
    """Return whether the path is in the very folder that one of this home's trials saved. A copy may be altered."""
    home, path = Home.located(), path.resolve()
    folder = next((each for each in (path, *path.parents) if is_uuid(each.name)), None)
    if folder is None or not home.database.exists():
        return False
    if folder.parent in (home.standalone / "checkpoints", *home.standalone.glob("*/checkpoints")):
        return True
    with contextlib.closing(checked_store()) as store:
        record = store.checkpoint_in_any_state(folder.name)
        return record is not None and store.path_of(record).resolve() == folder


def own_code_of(checkpoint: Path, uuid: str) -> OwnCode | None:
    """Return None unless this home's trial saved that uuid, and the checkpoint's code is still what it saved."""
    home = Home.located()
    if not (is_uuid(uuid) and home.database.exists()):
        return None
    for original in home.standalone.glob(f"*/checkpoints/{uuid}"):
        return OwnCode([]) if _has_the_code(checkpoint, original / CODE_FILE) else None
    with contextlib.closing(checked_store()) as store:
        if (record := store.checkpoint_in_any_state(uuid)) is None:
            return None
        trial = store.trial(record.trial_id)
        config = store.experiment(trial.experiment_id).config
    snapshot = SnapshotFolder(home.experiment(trial.experiment_id))
    if not any(_has_the_code(checkpoint, archive) for archive in (snapshot.archive, snapshot.first_archive)):
        return None
    return OwnCode(
        [WorkingFolder(home.trial(trial.experiment_id, trial.id)).path, snapshot.code], config, trial.hparams
    )


def _has_the_code(checkpoint: Path, archive: Path) -> bool:
    """Compare the bytes, since a manifest's checksums guard against accidents and anyone can make them."""
    filecmp.clear_cache()
    return archive.is_file() and filecmp.cmp(checkpoint / CODE_FILE, archive, shallow=False)
