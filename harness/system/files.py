"""File operations that hold across a crash or a power cut, and between machines.

NFS remembers that a name was missing, and a file's size and times, for up to a minute. Opening a folder renews what
it remembers of the names in it, and opening a file renews that file's. So a path that another machine may have written
is looked up through `uncached`, or through one of the three functions after it.
"""

import contextlib
import errno
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path

_BYTES_BETWEEN_FLUSHES = 16 << 20
_SYNC_FILE_RANGE_WRITE = 2
_FICLONE = 0x40049409  # Linux's request for a reflink
_OF_A_BAD_PATH = (errno.ENOTDIR, errno.EACCES, errno.EPERM, errno.ELOOP, errno.ENAMETOOLONG)


def write_all(descriptor: int, data: bytes | memoryview) -> None:
    remaining = memoryview(data)
    while remaining:
        remaining = remaining[os.write(descriptor, remaining) :]


def write_durably(path: Path, pieces: Iterable[bytes | memoryview]) -> None:
    """Write a file and flush it to disk. Its name is durable once its folder is synced."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
    try:
        written = flushed = 0
        for piece in pieces:
            for start in range(0, len(piece), _BYTES_BETWEEN_FLUSHES):
                write_all(descriptor, memoryview(piece)[start : start + _BYTES_BETWEEN_FLUSHES])
                written += min(len(piece) - start, _BYTES_BETWEEN_FLUSHES)
                if written - flushed >= _BYTES_BETWEEN_FLUSHES:
                    begin_flushing(descriptor, flushed, written - flushed)
                    flushed = written
            del piece  # so that it is freed before the next piece is made
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def begin_flushing(descriptor: int, start: int, size: int) -> None:
    """Start writing a range to disk, so that the disk works while the rest is written and not only in the fsync."""
    import ctypes

    if sync_file_range := getattr(ctypes.CDLL(None), "sync_file_range", None):
        sync_file_range(descriptor, ctypes.c_int64(start), ctypes.c_int64(size), _SYNC_FILE_RANGE_WRITE)


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(folder: Path) -> None:
    for parent, _, names in os.walk(folder):
        for name in names:
            path = Path(parent, name)
            if path.is_file() and not path.is_symlink():
                sync(path)
        sync(Path(parent))


def write_once(path: Path, text: str) -> str:
    """Create a file atomically unless it exists, and return its text, which is the first writer's on any machine."""
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}")
    try:
        write_durably(draft, [text.encode()])
        with contextlib.suppress(FileExistsError):
            os.link(draft, path)
    finally:
        draft.unlink(missing_ok=True)
    return uncached(path).read_text()


def replace_durably(path: Path, content: str | bytes) -> None:
    """Give a file new content that only its owner may read. It is never seen half-written.

    After a power cut the file may have its old content, unless its folder has been synced since.
    """
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}")
    try:
        draft.touch(0o600)
        write_durably(draft, [content.encode() if isinstance(content, str) else content])
        draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)


def clone_file(source: Path, target: Path, accessed_at: float | None = None) -> None:
    """Copy a file with its permissions and its time, sharing its blocks where the disk can. Its owner may write it."""
    target.unlink(missing_ok=True)
    try:
        with source.open("rb") as original, target.open("wb") as copy:
            fcntl.ioctl(copy, _FICLONE, original.fileno())
    except OSError:
        shutil.copyfile(source, target)
    status = source.stat()
    target.chmod(status.st_mode & 0o777 | 0o600)
    os.utime(target, ns=(status.st_atime_ns if accessed_at is None else int(accessed_at) * 10**9, status.st_mtime_ns))


def uncached(path: Path) -> Path:
    """Return the path, once this machine has forgotten that it, or any folder on the way to it, was missing.

    This costs one request to the server, and more only where a folder that was missing has since been made.
    """
    if not _open_folder(path.parent) and path.parent != path:
        _open_folder(uncached(path.parent))
    return path


def exists_uncached(path: Path) -> bool:
    """Return whether a file exists, even if another machine has just made or deleted it."""
    return uncached(path).exists()


def has_appeared(path: Path) -> bool:
    """Return whether a file exists that stays once it is made. Only a miss costs a request, so this suits polling."""
    return path.exists() or exists_uncached(path)


def stat_uncached(path: Path) -> os.stat_result | None:
    """Return a file's status with what other machines have written to it, or None if it is not there."""
    try:
        if not has_appeared(path):
            return None
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except FileNotFoundError:
        return None
    try:
        return os.fstat(descriptor)
    finally:
        os.close(descriptor)


def _open_folder(folder: Path) -> bool:
    """Open and close a folder, and return False if it seems missing. A disk that does not answer raises."""
    try:
        os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
    except FileNotFoundError:
        return False
    except OSError as error:
        if error.errno not in _OF_A_BAD_PATH:
            raise
    return True


def make_folder_durably(folder: Path) -> None:
    if folder.is_file():
        raise NotADirectoryError(errno.ENOTDIR, f"{folder} is a file", str(folder))
    if not folder.is_dir():
        make_folder_durably(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)
