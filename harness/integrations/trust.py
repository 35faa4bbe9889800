"""Which checkpoints this home's own trials wrote. Only their code and pickles run without being asked for."""

import contextlib
import filecmp
from dataclasses import dataclass
from pathlib import Path

from harness.checkpoint.format.file_names import is_uuid
from harness.checkpoint.format.manifest import CODE_FILE
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.spec import AttemptSpec
from harness.snapshots.snapshot import SnapshotFolder
from harness.snapshots.working_folder import WorkingFolder
from harness.store.home import Home, stored_location
from harness.system.files import has_appeared


@dataclass(frozen=True)
class OwnCode:
    """Holds the code folders and the spec that the home keeps for a checkpoint's trial, and the checkpoint lacks."""

    folders: list[Path]
    spec: AttemptSpec | None = None


def attempt_that_saved(home: Home, uuid: str) -> AttemptFolder | None:
    """Search the attempts' events for a checkpoint. This may run on a cluster's node, so it opens no database."""
    for folder in map(AttemptFolder, home.experiments.glob("*/trial-*/attempt-*")):
        if not has_appeared(events := folder.events):
            continue
        with contextlib.suppress(FileNotFoundError):  # its experiment is being deleted
            may_have_it = events.parents[2].name.isdecimal() and uuid.encode() in events.read_bytes()
            if may_have_it and folder.has_announced(uuid):
                return folder
    return None


def is_own_checkpoint(path: Path) -> bool:
    """Return whether the path is in the very folder that one of this home's trials saved. A copy may be altered."""
    home, path = Home.located(), path.resolve()
    folder = next((each for each in (path, *path.parents) if is_uuid(each.name)), None)
    if folder is None:
        return False
    if folder.parent in (home.standalone / "checkpoints", *home.standalone.glob("*/checkpoints")):
        return True
    attempt = attempt_that_saved(home, folder.name)
    if attempt is None:
        return False
    spec = AttemptSpec.read(attempt.spec)
    storage = home.staging(spec.experiment_id, spec.trial_id) if spec.upload_to else home.root / stored_location(spec)
    return (storage / folder.name).resolve() == folder


def own_code_of(checkpoint: Path, uuid: str) -> OwnCode | None:
    """Return the home's code for the checkpoint, or None if no trial here saved it or its code was altered."""
    home = Home.located()
    if not is_uuid(uuid):
        return None
    if original := next(home.standalone.glob(f"*/checkpoints/{uuid}"), None):
        return OwnCode([]) if _has_the_code(checkpoint, original / CODE_FILE) else None
    attempt = attempt_that_saved(home, uuid)
    if attempt is None:
        return None
    spec = AttemptSpec.read(attempt.spec)
    snapshot = SnapshotFolder.in_experiment(attempt.path.parents[1], spec.code_version)
    if not any(_has_the_code(checkpoint, archive) for archive in (snapshot.archive, snapshot.first_archive)):
        return None
    return OwnCode([WorkingFolder(attempt.path.parent).path, snapshot.code], spec)


def _has_the_code(checkpoint: Path, archive: Path) -> bool:
    """Compare the bytes, since a manifest's checksums guard against accidents and anyone can make them."""
    filecmp.clear_cache()
    return archive.is_file() and filecmp.cmp(checkpoint / CODE_FILE, archive, shallow=False)
