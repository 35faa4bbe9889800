"""Opens the checkpoint that a user names. Only that imports torch."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from harness.checkpoint.errors import CheckpointError
from harness.errors import InputError
from harness.store.local_copy import LocalCopy, local_copy

if TYPE_CHECKING:
    from harness.checkpoint.format.saved_state import SavedState


@contextlib.contextmanager
def checkpoint_files(location: str) -> Iterator[LocalCopy]:
    """Yield the files. A fault in them is bad input, since exit code 1 is kept for a finding such as a difference."""
    try:
        with local_copy(location) as copy:
            yield copy
    except CheckpointError as error:
        raise InputError(f"{str(error).rstrip('.')}.") from None


def open_copy(copy: LocalCopy, trust_pickle: bool) -> "SavedState":
    from harness.checkpoint.restore.find_latest import locate
    from harness.checkpoint.restore.opening import open_checkpoint

    if not copy.path.exists():
        raise InputError(
            f"{copy.path} does not exist. Give a checkpoint's file or folder, or a uuid from `checkpoint list`."
        )
    if trust_pickle:
        sys.path.append(str(Path.cwd()))  # where the classes in a pickle most likely are
    found, notes = locate(copy.path.resolve())
    saved = open_checkpoint(found, trust_pickle)
    saved.notes[:0] = notes
    return saved
