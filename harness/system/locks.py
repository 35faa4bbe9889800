"""File locks, which end with their process however it ends, and which a child can inherit.

They are taken with `flock`. GPFS keeps that to one machine, so there an open file description lock is added, which
has the same lifetime and reaches the other machines. The `flock` stays, since it is all that release 0.1.0 takes.
"""

import contextlib
import errno
import fcntl
import functools
import os
import struct
from collections.abc import Iterator
from pathlib import Path

from harness.errors import InputError, cause_of
from harness.system.files import has_appeared
from harness.system.mounts import network_mount_of

_F_OFD_SETLK, _F_OFD_SETLKW = 37, 38  # Linux's commands, which some builds of Python do not name
_STRUCT_FLOCK = struct.Struct("hhqqi4x")
_FCNTL_TYPES = {fcntl.LOCK_SH: fcntl.F_RDLCK, fcntl.LOCK_EX: fcntl.F_WRLCK, fcntl.LOCK_UN: fcntl.F_UNLCK}
_TAKEN = (errno.EAGAIN, errno.EACCES)
_REFUSED = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL)


def try_lock(path: Path) -> int | None:
    """Return a descriptor that holds the lock until every copy of it is closed, or None if the lock is taken."""
    with contextlib.ExitStack() as unless_locked:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        unless_locked.callback(os.close, descriptor)
        if not _set_lock(path, descriptor, fcntl.LOCK_EX, waits=False):
            return None
        unless_locked.pop_all()
    return descriptor


def is_held(path: Path) -> bool:
    if not has_appeared(path):
        return False
    descriptor = try_lock(path)
    if descriptor is not None:
        os.close(descriptor)
    return descriptor is None


@contextlib.contextmanager
def holding(path: Path, shared: bool = False) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        _set_lock(path, descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX, waits=True)
        yield
    finally:
        os.close(descriptor)


def unlock(path: Path, descriptor: int) -> None:
    """Release the lock, even though other processes have copies of the descriptor."""
    _set_lock(path, descriptor, fcntl.LOCK_UN, waits=False)


def _set_lock(path: Path, descriptor: int, operation: int, waits: bool) -> bool:
    """Apply one of `flock`'s operations, and return False if another holder is in the way."""
    try:
        fcntl.flock(descriptor, operation if waits else operation | fcntl.LOCK_NB)
        if _is_on_gpfs(path.parent, os.fstat(descriptor).st_dev):
            whole_file = _STRUCT_FLOCK.pack(_FCNTL_TYPES[operation], os.SEEK_SET, 0, 0, 0)
            fcntl.fcntl(descriptor, _F_OFD_SETLKW if waits else _F_OFD_SETLK, whole_file)
    except OSError as error:
        if error.errno in _TAKEN and not waits:
            return False
        if error.errno in _REFUSED:
            raise InputError(
                f"The disk of {path.parent} refuses file locks ({cause_of(error)}), and a home needs them. "
                "Set HARNESS_HOME to a folder on another disk, or have this one mounted with locks: "
                "Lustre needs the option flock, and NFS its lock service."
            ) from None
        raise
    return True


@functools.lru_cache(maxsize=256)  # The scheduler tests locks many times a second.
def _is_on_gpfs(folder: Path, _device: int) -> bool:
    """Return whether the folder is on GPFS. The device is part of the cache's key, so that a new mount is noticed."""
    mount = network_mount_of(folder.resolve())
    return mount is not None and mount.kind == "gpfs"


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
