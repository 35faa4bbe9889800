"""Checkpoints in a library's own layout. What the library leaves out is in `.harness`, in our format."""

import contextlib
import json
import logging
import uuid
from collections.abc import Callable
from pathlib import Path

import torch
from torch.nn.parameter import is_lazy

from harness.checkpoint.errors import CheckpointError
from harness.checkpoint.format import script_folder
from harness.checkpoint.format.manifest import Progress
from harness.checkpoint.format.script_folder import OUR_PART
from harness.checkpoint.restore.opening import open_checkpoint
from harness.checkpoint.state.state_map import StateMap
from harness.checkpoint.stores.local import Storage
from harness.errors import HarnessError
from harness.integrations.attachment.attachment import Attachment
from harness.protocol.events import CheckpointSaved, Event, UploadBegun
from harness.protocol.spec import AttemptSpec
from harness.system.files import has_appeared, sync_tree, uncached, write_once
from harness.training.distributed.process_groups import ProcessGroups
from harness.training.reporting.attempt import Attempt
from harness.training.state import object_store
from harness.training.state.restoring.resume_point import ResumePoint
from harness.training.state.saving.safety_timer import SafetyTimer, has_a_backlog
from harness.training.state.saving.saver import Saver

_log = logging.getLogger("harness")


def find_newest(spec: AttemptSpec, groups: ProcessGroups) -> tuple[Path, ResumePoint] | None:
    """Return the newest intact checkpoint, or else the initial one if an attached trainer saved it."""
    ranks, faults = groups.runtime, []
    if not groups.files.is_direct:
        raise HarnessError("A library writes its checkpoints itself. Remove checkpoint_storage.save_on_rank.")
    for path in spec.checkpoints:
        fault = object_store.download(spec, path, ranks, lambda: None)
        if fault := fault or ranks.broadcast(None if ranks.rank else script_folder.fault_in(path)):
            faults.append(fault)
            continue
        for fault in faults:
            _log.warning("Falling back to an earlier checkpoint, because %s.", fault)
        return path, ResumePoint(open_checkpoint(path / OUR_PART), None)
    if faults:
        raise CheckpointError.for_all_damaged(faults)
    if spec.start is not None and has_appeared(ours := Path(spec.start.path, OUR_PART)):
        return ours.parent, ResumePoint(open_checkpoint(ours), spec.start)
    return None


def path_to_resume_from(attachment: Attachment, scripts_own: str | None) -> str | None:
    """Return where the library is to resume from if the stage has no checkpoint, as it was in the first attempt.

    A script that looks for its own last checkpoint would otherwise find one that a lost attempt had left.
    """
    if (start := attachment.spec.start) and attachment.starts_from_elsewhere and start.keeps_position:
        return start.path
    note = attachment.attempt.folder.path.with_name(f"start-of-stage-{attachment.stage.number}.json")
    first: str | None = json.loads(write_once(note, json.dumps(scripts_own))) if not attachment.ranks.rank else None
    return attachment.ranks.broadcast(first)


class _UnannouncedAttempt(Attempt):
    def emit(self, event: Event) -> None:
        """Announce nothing, since our part counts only with the whole checkpoint."""
        if isinstance(event, CheckpointSaved):
            self.latest_saved = self.spec.storage / event.uuid


class LibrarySaver:
    """Has the library write into a partial folder, and commits that. Training waits, as for the library's own saves."""

    def __init__(
        self,
        attachment: Attachment,
        write: Callable[[Path], None],
        state: Callable[[], StateMap],
        model: torch.nn.Module,
        calls_hooks: bool = False,
    ) -> None:
        self._attachment = attachment
        self._write = write
        self._state = state
        self._storage = Storage(attachment.spec.storage)
        self._timer = SafetyTimer(attachment.spec, calls_hooks)
        self._timer.size = sum(each.numel() * each.itemsize for each in model.parameters() if not is_lazy(each))
        self._was_dropped = False

    def safety_checkpoint_is_due(self) -> bool:
        return self._timer.seconds_until_due() <= 0

    def lost_the_last_save(self) -> bool:
        return self._was_dropped

    def finish(self) -> None:
        """Do nothing, since no save goes on in the background."""

    def save(self, progress: Progress, reason: str, is_last: bool = False) -> None:
        attempt, ranks = self._attachment.attempt, self._attachment.ranks
        name = str(uuid.uuid4())
        with self._timer.saving():
            if ranks.rank == 0:
                attempt.folder.note_begun_save(name)
                with self._storage.explaining():
                    self._storage.begin(name)
            folder = uncached(self._storage.partial_path_of(name := ranks.broadcast(name)))
            with self._attachment.rng.preserved():
                self._write(folder)
            ranks.allgather(None)  # Our part depends on what the library has written.
            self._write_our_part(folder, name, progress, reason)
            sync_tree(folder)  # on each machine, since each has its own unwritten pages
            ranks.allgather(None)
            is_stored = ranks.rank == 0 and self._commit(name, progress, reason, is_last or reason == "validation")
            self._was_dropped, self._timer.size = ranks.broadcast((not is_stored, self._timer.size))
            self._timer.has_a_backlog = has_a_backlog(self._storage.folder)

    def _write_our_part(self, folder: Path, name: str, progress: Progress, reason: str) -> None:
        """Write our part of a library's checkpoint. It has that one's uuid, so a renamed copy is still known."""
        attachment = self._attachment
        spec = attachment.spec.model_copy(update={"storage": folder, "upload_to": None})
        attempt = _UnannouncedAttempt(attachment.attempt.folder, spec, attachment.ranks.rank, is_watched=False)
        with contextlib.closing(attempt):
            saver = Saver(self._state(), attempt, attachment.backend, new_uuid=lambda: name)
            saver.save(progress, reason, is_last=True)
            saver.finish()
        assert attempt.latest_saved is not None
        if attachment.ranks.rank == 0:
            attempt.latest_saved.rename(folder / OUR_PART)
        attachment.ranks.allgather(None)

    def _commit(self, name: str, progress: Progress, reason: str, is_needed: bool) -> bool:
        attempt, spec = self._attachment.attempt, self._attachment.spec
        with self._storage.explaining():
            size = script_folder.seal(self._storage.partial_path_of(name), {"steps_completed": progress.batches})
            self._storage.commit(name)
        self._timer.size = size
        if spec.upload_to is not None:
            attempt.emit(UploadBegun(name))
            if not object_store.upload(spec, self._storage.path_of(name), is_needed, on_progress=lambda: None):
                return False
        attempt.emit(CheckpointSaved(name, progress.batches, size, reason))
        return True
