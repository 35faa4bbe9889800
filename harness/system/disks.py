"""Tells when a disk is full, read-only or absent. Such an outage is waited out, and is no fault of a trial."""

import contextlib
import errno
import os
import tempfile
from pathlib import Path

from harness.errors import cause_of
from harness.system.files import make_folder_durably, sync, uncached

# Every folder of ours has this file. It tells the folder from an empty mount point, and keeps it out of snapshots.
MARKER = ".trial-harness"

_MOST_BYTES_SPARED = 4 << 20
OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
OUT_OF_REACH = (errno.ESTALE, errno.EIO, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN, errno.ENODEV)
# A folder that was once writable gives these when its disk is unmounted, or the user's ticket for it has expired.
_LOCKED_OUT = (errno.ENOENT, errno.EACCES, errno.EPERM)


def make_marked_folder(folder: Path) -> None:
    make_folder_durably(folder)
    (folder / MARKER).touch()
    sync(folder)


def is_outage(error: OSError) -> bool:
    """Return whether a write to one of our own folders may succeed later."""
    return error.errno in (*OUT_OF_SPACE, *OUT_OF_REACH, *_LOCKED_OUT)


def _bytes_spared(disk: os.statvfs_result) -> int:
    """Return how much room checkpoints leave, so that the database can still record a command."""
    return min(disk.f_blocks * disk.f_frsize // 16, _MOST_BYTES_SPARED)


def check_has_room(folder: Path) -> None:
    """Raise OSError if the folder is absent, or its disk is read-only or full. This writes nothing."""
    disk = os.statvfs(folder)
    if disk.f_flag & os.ST_RDONLY:
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))
    if disk.f_bavail * disk.f_frsize < _bytes_spared(disk):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def outage_of(*folders: Path, tries_writing: bool = True) -> str | None:
    """Return why one of our folders cannot be written for now, or None. Only a write shows that a quota is used up."""
    for folder in folders:
        try:
            uncached(folder / MARKER).stat()
            check_has_room(folder)
            if tries_writing:
                with tempfile.TemporaryFile(dir=folder) as probe:
                    probe.write(b"\n")
        except OSError as error:
            if is_outage(error):
                return _describe(folder, error)
    return None


def _describe(folder: Path, error: OSError) -> str:
    if isinstance(error, FileNotFoundError):
        return f"{folder} is not there. Mount its disk, or put it back."
    fix = "Free some space there." if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Check its disk."
    return f"{folder} cannot be written: {cause_of(error)}. {fix}"


def manage_reserve(file: Path) -> None:
    """Delete the file if its disk is full, which leaves room for `kill` or `delete`. Otherwise see that it exists."""
    with contextlib.suppress(OSError):
        disk = os.statvfs(file.parent)
        free, spared = disk.f_bavail * disk.f_frsize, _bytes_spared(disk)
        if free < spared // 4:
            file.unlink()
        elif free > 2 * spared and not file.exists():
            file.write_bytes(os.urandom(spared // 4))  # A disk that compresses would keep no room for zeros.
