"""The folder that holds one trial's checkpoints, and the life of a checkpoint inside it."""

import contextlib
import shutil
import uuid
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from harness.checkpoint.errors import StorageError, StorageOutage
from harness.checkpoint.format.file_names import is_uuid
from harness.checkpoint.format.integrity import is_committed
from harness.errors import cause_of
from harness.system.disks import check_has_room, is_outage
from harness.system.files import sync, uncached, write_durably

_PARTIAL = ".partial"


@dataclass(frozen=True)
class Storage:
    folder: Path

    def path_of(self, checkpoint_uuid: str) -> Path:
        return self.folder / checkpoint_uuid

    def partial_path_of(self, checkpoint_uuid: str) -> Path:
        return self.path_of(checkpoint_uuid + _PARTIAL)

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Turn an OSError from the block's writes into a StorageError that says what to do."""
        try:
            yield
        except OSError as error:
            raise (StorageOutage if is_outage(error) else StorageError)(
                f"Cannot write checkpoints to {self.folder}: {cause_of(error)}. "
                "Check that its disk is mounted, writable and has room, or choose another checkpoint_storage."
            ) from None

    def make(self) -> None:
        """Make the folder, but not its parent. That may be missing because its disk is, and would then be hidden."""
        if not self.folder.is_dir():
            self.folder.mkdir(exist_ok=True)
            sync(self.folder.parent)

    def check_writable(self) -> None:
        probe = self.folder / f"{uuid.uuid4()}{_PARTIAL}"
        with self.explaining():
            self.make()
            try:
                write_durably(probe, [b"\n"])
            finally:
                probe.unlink(missing_ok=True)

    def begin(self, checkpoint_uuid: str) -> None:
        """Make the partial folder, to be filled with durable files."""
        for leftover in (self.partial_path_of(checkpoint_uuid), self.path_of(checkpoint_uuid)):  # of an earlier try
            shutil.rmtree(leftover, ignore_errors=True)
        check_has_room(self.folder)
        self.partial_path_of(checkpoint_uuid).mkdir()

    def commit(self, checkpoint_uuid: str) -> None:
        sync(partial := self.partial_path_of(checkpoint_uuid))
        partial.rename(self.path_of(checkpoint_uuid))
        sync(self.folder)

    def discard(self, checkpoint_uuid: str) -> None:
        """Remove a checkpoint, or what a failed save has left, if the disk allows."""
        with contextlib.suppress(OSError):
            self.delete(checkpoint_uuid)

    def delete(self, checkpoint_uuid: str) -> None:
        """Remove the checkpoint. Raise OSError if any of it stays, or may lie on a disk that is not mounted."""
        uncached(self.folder.parent).stat()
        doomed = self.partial_path_of(checkpoint_uuid)
        with contextlib.suppress(FileNotFoundError):  # It is renamed first, so that one under its real name is whole.
            uncached(self.path_of(checkpoint_uuid)).rename(doomed)
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(doomed)

    def sweep(self, keep: Collection[str]) -> list[Path]:
        """Remove the saves that were never finished, and return the finished ones that are not among `keep`.

        No worker may be writing.
        """
        if not uncached(self.folder).is_dir():
            return []
        unknown = []
        for entry in list(self.folder.iterdir()):
            name = entry.name.removesuffix(_PARTIAL)
            if not is_uuid(name) or entry.name in keep:
                continue
            if entry.name == name and is_committed(entry):
                unknown.append(entry)
            elif entry.is_dir():
                shutil.rmtree(entry, ignore_errors=True)
            else:
                entry.unlink()
        return unknown
