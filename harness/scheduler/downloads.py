"""Copies of checkpoints and of code, for use outside the home."""

import contextlib
import os
import re
import shutil
import tarfile
import tempfile
import uuid
from pathlib import Path

from harness.checkpoint.errors import CheckpointError
from harness.checkpoint.manifest import MANIFEST_FILE, parse_manifest
from harness.checkpoint.remote.jobs import NotInStore, is_url
from harness.checkpoint.script_folder import CHECKSUMS_FILE, is_sealed
from harness.errors import HarnessError, InputError
from harness.files import sync_tree
from harness.scheduler.code_snapshot import SnapshotFolder
from harness.scheduler.storage import runner_for
from harness.scheduler.store.records import CheckpointRecord
from harness.scheduler.store.store import Store

_IMPORTS_DETERMINED = re.compile(rb"^\s*(import|from) determined\b", re.MULTILINE)


def kept_checkpoint(store: Store, checkpoint_uuid: str) -> CheckpointRecord:
    if (checkpoint := store.checkpoint(checkpoint_uuid)) is None:
        raise InputError(f"Checkpoint {checkpoint_uuid} is no longer kept. Choose one from `harness checkpoint list`.")
    return checkpoint


def copy_out(store: Store, checkpoint_uuid: str, target: Path, for_determined: bool = False) -> Path:
    """A new `target` appears only once it is whole. One that has this very checkpoint is left as it is."""
    target = target.expanduser().absolute()
    if not _holds(target, checkpoint_uuid):
        if os.path.lexists(target) and not (for_determined and target.is_dir()) and not is_sealed(target):
            raise InputError(f"{target} already exists. Remove it, or choose another folder.")
        _copy(store, kept_checkpoint(store, checkpoint_uuid), target)
    if for_determined and not is_sealed(target) and not (target / "state_dict.pth").exists():
        add_determineds_files(target)
    return target


def add_determineds_files(folder: Path) -> None:
    """`state_dict.pth` and the rest, beside ours."""
    from harness.checkpoint.opening import open_checkpoint  # imports torch
    from harness.checkpoint.tools.export import export

    saved = open_checkpoint(folder)
    pickled = saved.manifest.pickled if saved.manifest else []
    # Such state needs the trial's classes, and would keep `torch.load` from opening the weights.
    saved.parts = {
        name: part
        for name, part in saved.parts.items()
        if not (name.startswith(("callbacks/", "extras")) and any(name in place for place in pickled))
    }
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        export(saved, exported := Path(scratch, "export"), "determined", trust_pickle=True)
        for entry in sorted(exported.iterdir(), key=lambda each: each.name == "state_dict.pth"):
            if not os.path.lexists(folder / entry.name):
                entry.rename(folder / entry.name)


def is_written_for_determined(store: Store, experiment_id: int) -> bool:
    snapshot = SnapshotFolder(store.home.experiment(experiment_id))
    sources = (snapshot.code / name for name in snapshot.digests() if name.endswith(".py"))
    return any(file.is_file() and _IMPORTS_DETERMINED.search(file.read_bytes()) for file in sources)


def pack_code(store: Store, experiment_id: int, folder: Path) -> Path:
    """As it was submitted. What was too large to copy is a link."""
    snapshot = SnapshotFolder(store.home.experiment(store.experiment(experiment_id).id))
    folder.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path := folder / f"experiment_{experiment_id}_model_def.tgz", "w:gz") as archive:
        for name in (name for name in snapshot.digests() if os.path.lexists(snapshot.code / name)):
            archive.add(snapshot.code / name, name)
    return path


def _holds(target: Path, checkpoint_uuid: str) -> bool:
    with contextlib.suppress(OSError, CheckpointError):
        return parse_manifest((target / MANIFEST_FILE).read_bytes(), target).uuid == checkpoint_uuid
    return False


def _copy(store: Store, checkpoint: CheckpointRecord, target: Path) -> None:
    experiment = store.experiment(store.trial(checkpoint.trial_id).experiment_id)
    location = store.location_of(checkpoint)
    partial = (target if target.is_dir() else target.parent) / f"{uuid.uuid4().hex[:8]}.partial"
    partial.parent.mkdir(parents=True, exist_ok=True)
    try:
        if is_url(location):
            runner = runner_for(experiment.config, experiment.launch.renewed())
            runner.run("download", store.remote(location), str(partial))
        else:
            shutil.copytree(location, partial)
            sync_tree(partial)
        if store.checkpoint(checkpoint.uuid) is None:  # so the copy may have met its deletion
            raise FileNotFoundError
        if target.is_dir():
            _move_into(partial, target)
        else:
            partial.rename(target)
    except (NotInStore, FileNotFoundError, shutil.Error):
        raise HarnessError(f"{location} is gone or incomplete. If retention has just replaced it, try again.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _move_into(copy: Path, target: Path) -> None:
    if is_sealed(copy) and is_sealed(target) and len({(f / CHECKSUMS_FILE).read_bytes() for f in (copy, target)}) == 1:
        return
    entries = sorted(copy.iterdir(), key=lambda entry: entry.name in (MANIFEST_FILE, CHECKSUMS_FILE))
    for name in (*(entry.name for entry in entries), "state_dict.pth"):
        if os.path.lexists(target / name):
            raise InputError(f"{target / name} already exists. Remove it, or choose another folder.")
    for entry in entries:
        entry.rename(target / entry.name)
