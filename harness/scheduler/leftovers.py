"""Clears away what an attempt leaves when it ends, and nothing that may be of use to anyone."""

import contextlib
import shutil
from pathlib import Path

from harness.attempt.events import CheckpointSaved
from harness.attempt.folder import AttemptFolder
from harness.attempt.working_folder import WorkingFolder
from harness.checkpoint.errors import CheckpointError
from harness.checkpoint.manifest import MANIFEST_FILE, parse_manifest
from harness.scheduler.store.records import AttemptRecord
from harness.scheduler.store.store import Store


def clear_leftovers(store: Store, attempt: AttemptRecord, folder: AttemptFolder) -> None:
    """No process of the trial may be running."""
    trial = store.trial(attempt.trial_id)
    shutil.rmtree(store.home.staging(trial.experiment_id, trial.id), ignore_errors=True)
    with contextlib.suppress(OSError):
        WorkingFolder(folder.path.parent).drop_unchanged()
    if store.home.has_borrowed(attempt.storage):
        return
    with contextlib.suppress(OSError):  # storage that is out of reach must not stop other trials
        storage = store.storage_of(attempt)
        recorded = {row[0] for row in store.execute("SELECT uuid FROM checkpoints WHERE trial_id = ?", trial.id)}
        for path in storage.sweep(keep=recorded):
            if _was_cut_off(store, attempt, path):
                storage.delete(path.name)
            else:
                folder.note(f"The database does not know the checkpoint {path}, which is left alone.")


def _was_cut_off(store: Store, attempt: AttemptRecord, path: Path) -> bool:
    """Return whether this trial's worker wrote it and died before it could announce it, which is what commits it."""
    try:
        manifest = parse_manifest((path / MANIFEST_FILE).read_bytes(), path)
    except (OSError, CheckpointError):
        return False
    saver, trial = manifest.trial, store.trial(attempt.trial_id)
    folder = store.home.attempt(trial.experiment_id, trial.id, saver.attempt)
    is_its_own = manifest.uuid == path.name and Path(saver.code_folder).parent == folder.path.parent
    announced = {event.uuid for event in folder.read_events(0)[0] if isinstance(event, CheckpointSaved)}
    return is_its_own and saver.attempt <= attempt.number and folder.spec.exists() and path.name not in announced
