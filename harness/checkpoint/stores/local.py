"""The folder that holds one trial's checkpoints, and the life of a checkpoint inside it."""

import contextlib
import shutil
import uuid
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from harness.checkpoint.errors import StorageError
from harness.checkpoint.format.integrity import is_committed
from harness.errors import cause_of
from harness.files import make_folder_durably, sync, write_durably

MARKER = ".trial-harness"  # in every folder of ours, so that no snapshot of code takes it in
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
            raise StorageError(
                f"Cannot write checkpoints to {self.folder}: {cause_of(error)}. "
                "Free some space there, fix its permissions, or choose another checkpoint_storage."
            ) from None

    def check_writable(self) -> None:
        probe = self.folder / f"{uuid.uuid4()}{_PARTIAL}"
        with self.explaining():
            make_folder_durably(self.folder)
            try:
                write_durably(probe, [b"\n"])
            finally:
                probe.unlink(missing_ok=True)

    @contextlib.contextmanager
    def creating(self, checkpoint_uuid: str) -> Iterator[Path]:
        """Yield a folder to fill with durable files. It gets its real name only if the block succeeds."""
        partial = self.partial_path_of(checkpoint_uuid)
        try:
            with self.explaining():
                partial.mkdir()
                yield partial
                sync(partial)
                partial.rename(self.path_of(checkpoint_uuid))
                sync(self.folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def delete(self, checkpoint_uuid: str) -> None:
        # Renamed first, so that a folder under its real name is always whole.
        doomed = self.partial_path_of(checkpoint_uuid)
        with contextlib.suppress(FileNotFoundError):
            self.path_of(checkpoint_uuid).rename(doomed)
        shutil.rmtree(doomed, ignore_errors=True)

    def sweep(self, keep: Collection[str]) -> list[Path]:
        """Remove the saves that were never finished, and return the finished ones that are not among `keep`.

        No worker may be writing.
        """
        if not self.folder.is_dir():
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


def is_uuid(name: str) -> bool:
    try:
        return str(uuid.UUID(name)) == name
    except ValueError:
        return False
