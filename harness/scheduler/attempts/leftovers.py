"""Clears away what an attempt leaves when it ends, and nothing that may be of use to anyone."""

import contextlib
import shutil

from harness.protocol.attempt_folder import AttemptFolder
from harness.records import AttemptRecord, CheckpointState
from harness.snapshots.working_folder import WorkingFolder
from harness.store.store import Store
from harness.system.files import has_appeared, uncached


def clear_leftovers(store: Store, attempt: AttemptRecord, folder: AttemptFolder) -> None:
    """Remove unchanged copies and cut-off saves. No process of the trial may be running."""
    trial = store.trial(attempt.trial_id)
    with contextlib.suppress(OSError):
        shutil.rmtree(uncached(store.home.staging(trial.experiment_id, trial.id)), ignore_errors=True)
        WorkingFolder(folder.trial_folder).drop_unchanged()
    if store.home.has_borrowed(attempt.storage):
        return
    with contextlib.suppress(OSError):  # storage that is out of reach must not stop other trials
        storage = store.storage_of(attempt)
        recorded = {each.uuid for each in store.checkpoints_of([trial.id], CheckpointState)}
        for path in storage.sweep(keep=recorded):
            if any(_was_cut_off(AttemptFolder(each), path.name) for each in folder.trial_folder.glob("attempt-*")):
                storage.delete(path.name)
            else:
                folder.note(
                    f"The database does not know the checkpoint {path}, which is left alone. "
                    "To go on from it, give it to --resume-from."
                )


def _was_cut_off(folder: AttemptFolder, uuid: str) -> bool:
    """Return whether the attempt began that checkpoint and died before announcing it.

    Its manifest cannot tell: a home that was restored from a backup gives the same numbers to other attempts.
    """
    if not has_appeared(folder.begun_saves) or uuid not in folder.begun_saves.read_text().split():
        return False
    return not folder.has_announced(uuid)
