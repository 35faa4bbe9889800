"""Detects a checkpoint's layout, reads it, and upgrades it."""

from pathlib import Path

from harness.checkpoint.errors import DamagedCheckpoint
from harness.checkpoint.foreign import LAYOUTS, Layout
from harness.checkpoint.foreign.file_readers.safe_pickle import parsing
from harness.checkpoint.foreign.source import Source
from harness.checkpoint.format import reader
from harness.checkpoint.format.file_names import MANIFEST_FILE
from harness.checkpoint.format.saved_state import SavedState
from harness.checkpoint.format.script_folder import OUR_PART
from harness.checkpoint.restore.normalize import upgrade
from harness.checkpoint.stores.file_access import DIRECT, FileAccess
from harness.ranks import Ranks
from harness.system.files import uncached


class NoCheckpoint(DamagedCheckpoint):
    """Nothing at this path looks like a checkpoint."""


def detect(source: Source) -> Layout:
    if not source.files.is_direct:
        return reader  # only a trial's own checkpoints are read through another rank
    uncached(source.path / MANIFEST_FILE)  # A checkpoint that only seemed missing would be passed over, and deleted.
    if not source.path.exists():
        raise NoCheckpoint(source.path, "does not exist")
    for layout in LAYOUTS:
        if layout.detect(source):
            return layout
    names = sorted(entry.name for entry in source.path.iterdir()) if source.path.is_dir() else []
    holds = ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")
    raise NoCheckpoint(source.path, f"holds no saved state{f', only {holds}' if names else ''}")


def open_checkpoint(
    path: Path, trust_pickle: bool = False, files: FileAccess = DIRECT, ranks: Ranks | None = None
) -> SavedState:
    """Return the checkpoint at exactly this path, in today's form."""
    source = Source(path, trust_pickle, files, ranks)
    with parsing(path, "a checkpoint in any known layout"):
        return upgrade(detect(source).read(source))


def our_part_of(saved: SavedState) -> SavedState | None:
    """Return what an attached trainer's checkpoint holds in our format, beside the library's own files."""
    folder = (saved.path if saved.path.is_dir() else saved.path.parent) / OUR_PART
    return open_checkpoint(folder) if folder.is_dir() else None
