"""Copies of checkpoints and of code, for use outside the home."""

import contextlib
import os
import re
import shutil
import uuid
from pathlib import Path

from harness.checkpoint.errors import CheckpointError
from harness.checkpoint.format.file_names import MANIFEST_FILE
from harness.checkpoint.format.integrity import fault_in
from harness.checkpoint.format.manifest import CODE_FILE, FileEntry, parse_manifest
from harness.checkpoint.format.script_folder import CHECKSUMS_FILE, checksum_of, is_sealed
from harness.checkpoint.stores.remote import NotInStore, is_url
from harness.checkpoint.tools.determined_files import add_determineds_files
from harness.errors import HarnessError, InputError
from harness.records import CheckpointRecord, ExperimentRecord
from harness.scheduler.experiment_storage import runner_for
from harness.scheduler.launch_variables import renewed
from harness.service.queries.checkpoints import kept_checkpoint
from harness.snapshots.code_archive import prepare_for_sharing, write_tarball
from harness.snapshots.snapshot import SnapshotFolder
from harness.store.store import Store
from harness.system.files import sync_tree, write_durably

_IMPORTS_DETERMINED = re.compile(rb"^\s*(import|from) determined\b", re.MULTILINE)


def copy_out(store: Store, checkpoint_uuid: str, target: Path, for_determined: bool = False) -> Path:
    """Copy a checkpoint. A new `target` appears only once it is whole, and one that already has it is left alone."""
    target = target.expanduser().absolute()
    if is_copied_now := not _holds(target, checkpoint_uuid):
        if os.path.lexists(target) and not (for_determined and target.is_dir()) and not is_sealed(target):
            raise InputError(f"{target} already exists. Remove it, or choose another folder.")
        _copy(store, kept_checkpoint(store, checkpoint_uuid), target)
    elif fault := fault_in(target):
        raise InputError(f"{target} has a damaged copy of this checkpoint: {fault}. Remove it, and download again.")
    if for_determined and not is_sealed(target) and not (target / "state_dict.pth").exists():
        add_determineds_files(target, trust_pickle=is_copied_now)
    return target


def is_written_for_determined(store: Store, experiment_id: int) -> bool:
    snapshot = store.home.snapshot_of(store.experiment(experiment_id))
    sources = (snapshot.code / name for name in snapshot.digests() if name.endswith(".py"))
    return any(file.is_file() and _IMPORTS_DETERMINED.search(file.read_bytes()) for file in sources)


def pack_code(store: Store, experiment_id: int, folder: Path) -> tuple[Path, list[str]]:
    """Return the packed file, and the names that are left out of it because they may hold secrets."""
    experiment, path = store.experiment(experiment_id), folder / f"experiment_{experiment_id}_model_def.tgz"
    folder.mkdir(parents=True, exist_ok=True)
    return path, write_tarball(
        _ready_for_sharing(store.home.snapshot_of(experiment), experiment), experiment.config, path
    )


def _ready_for_sharing(snapshot: SnapshotFolder, experiment: ExperimentRecord) -> SnapshotFolder:
    prepare_for_sharing(snapshot, experiment.config, Path(experiment.code_path).joinpath)
    return snapshot


def _holds(target: Path, checkpoint_uuid: str) -> bool:
    with contextlib.suppress(OSError, CheckpointError):
        return parse_manifest((target / MANIFEST_FILE).read_bytes(), target).uuid == checkpoint_uuid
    return False


def _copy(store: Store, checkpoint: CheckpointRecord, target: Path) -> None:
    experiment = store.experiment_of(checkpoint.trial_id)
    location = store.location_of(checkpoint)
    partial = (target if target.is_dir() else target.parent) / f"{uuid.uuid4().hex[:8]}.partial"
    partial.parent.mkdir(parents=True, exist_ok=True)
    try:
        if is_url(location):
            runner = runner_for(experiment.config, renewed(experiment.launch))
            runner.run("download", store.remote(location), str(partial))
        else:
            shutil.copytree(location, partial)
            sync_tree(partial)
        if store.checkpoint(checkpoint.uuid) is None:  # It was deleted meanwhile, so the copy may be partial.
            raise FileNotFoundError
        if fault := fault_in(partial):
            raise HarnessError(f"Checkpoint {checkpoint.uuid} is damaged: {fault.replace(str(partial), location)}.")
        _replace_first_archive(store, experiment, partial)
        if target.is_dir():
            _move_into(partial, target)
        else:
            partial.rename(target)
    except (NotInStore, FileNotFoundError, shutil.Error):
        raise HarnessError(f"{location} is gone or incomplete. If retention has just replaced it, try again.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _replace_first_archive(store: Store, experiment: ExperimentRecord, copy: Path) -> None:
    """Take the secrets out of the copy of a checkpoint that release 0.1.0 saved."""
    snapshot = SnapshotFolder(store.home.experiment(experiment.id))
    code, first = copy / CODE_FILE, snapshot.first_archive
    if is_sealed(copy) or not first.exists() or checksum_of(code) != checksum_of(first):
        return
    shutil.copyfile(_ready_for_sharing(snapshot, experiment).archive, code)
    manifest, secrets = parse_manifest((copy / MANIFEST_FILE).read_bytes(), copy), experiment.config.secrets
    entry = FileEntry.of_whole(code.read_bytes())
    changes = {
        "files": manifest.files | {CODE_FILE: entry},
        "hyperparameters": secrets.hidden_in(manifest.hyperparameters),
        "trial": manifest.trial.model_copy(update={"config": secrets.hidden_in(manifest.trial.config)}),
    }
    write_durably(copy / MANIFEST_FILE, [manifest.model_copy(update=changes).to_bytes()])


def _move_into(copy: Path, target: Path) -> None:
    if is_sealed(copy) and is_sealed(target) and len({(f / CHECKSUMS_FILE).read_bytes() for f in (copy, target)}) == 1:
        return
    entries = sorted(copy.iterdir(), key=lambda entry: entry.name in (MANIFEST_FILE, CHECKSUMS_FILE))
    for name in (*(entry.name for entry in entries), "state_dict.pth"):
        if os.path.lexists(target / name):
            raise InputError(f"{target / name} already exists. Remove it, or choose another folder.")
    for entry in entries:
        entry.rename(target / entry.name)
