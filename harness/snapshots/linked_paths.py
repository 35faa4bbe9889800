"""Notices changes under the paths that trials use in place, from their files' sizes and times alone."""

import contextlib
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

import xxhash

from harness.system.files import stat_uncached


class _File(NamedTuple):
    name: str  # within the linked path, or empty if that is a file itself
    size: int
    modified: int
    changed: int  # the ctime, which also moves when an older file is put in this one's place


class LinkedState(NamedTuple):
    """A digest of a path's files, which has the same size however many they are."""

    digest: str
    newest: int  # the time of the last write to any of them, in nanoseconds

    @classmethod
    def of(cls, path: Path) -> Self:
        files = list(_files_under(path))
        return cls(_digest(files), max((file.modified for file in files), default=0))

    def changes(self, path: Path, name: str, idle_since: float) -> list[str]:
        """Return the names of what has changed, or `name` alone if it cannot be told which.

        A new file counts only if it came after `idle_since`. An earlier one may be a cache that a trial has written.
        """
        files = list(_files_under(path))
        newer = [file for file in files if file.modified > self.newest]
        if _digest(file for file in files if file.modified <= self.newest) == self.digest:
            return [str(Path(name, file.name)) for file in newer if file.changed > idle_since * 1e9]
        return [str(Path(name, file.name)) for file in newer] or [name]


def last_activity(attempt_folders: Iterable[Path]) -> float:
    """Return when anything was last written to those attempts' folders, as happens when each ends."""
    files = (file for folder in attempt_folders for file in folder.iterdir())
    statuses = (file.lstat() if file.is_symlink() else stat_uncached(file) for file in files)
    return max((status.st_mtime for status in statuses if status), default=math.inf)


def last_change(path: Path) -> float:
    """Return when a file under the path was last written or put there, or 0 if there is none."""
    return max((file.changed for file in _files_under(path)), default=0) / 1e9


def _digest(files: Iterable[_File]) -> str:
    digest = xxhash.xxh3_64()
    for file in sorted(files):
        digest.update(os.fsencode(f"{file.name}\0{file.size}\0{file.modified}\0"))
    return digest.hexdigest()


def _files_under(path: Path) -> Iterator[_File]:
    pending, seen = [""], set()
    while pending:
        name = pending.pop()
        with contextlib.suppress(OSError):  # what cannot be read is no part of the digest
            entry = path / name
            status = entry.stat()
            if not entry.is_dir():
                yield _File(name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            elif entry.name != "__pycache__" and (status.st_dev, status.st_ino) not in seen:
                seen.add((status.st_dev, status.st_ino))
                pending += sorted(f"{name}/{inner}".lstrip("/") for inner in os.listdir(entry))  # noqa: PTH208
