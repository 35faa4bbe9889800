"""File locks, which end with their process however it ends, and which a child can inherit."""

import contextlib
import fcntl
import functools
import os
from collections.abc import Iterator
from pathlib import Path


def try_lock(path: Path) -> int | None:
    """Return a descriptor that holds the lock until every copy of it is closed, or None if the lock is taken."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def is_held(path: Path) -> bool:
    if not path.exists():
        return False
    descriptor = try_lock(path)
    if descriptor is not None:
        os.close(descriptor)
    return descriptor is None


@contextlib.contextmanager
def holding(path: Path, shared: bool = False) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def holder_of(path: Path) -> int | None:
    """Return the process id that `sign` wrote, if on this machine. It is valid only while the lock is held."""
    try:
        pid, machine = path.read_text().split()
        return int(pid) if machine == _this_machine() else None
    except (OSError, ValueError):
        return None


def sign(descriptor: int, pid: int) -> None:
    os.pwrite(descriptor, f"{pid:10} {_this_machine():36}\n".encode(), 0)


@functools.cache
def _this_machine() -> str:
    """Return the id of this machine's current boot. A host name would not do: a laptop's changes with its network."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return boot.read_text().strip() if boot.exists() else "any"
