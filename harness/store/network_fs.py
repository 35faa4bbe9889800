"""Whether other machines may use a home, and whether its disk's locks reach them."""

import contextlib
import os
import re
import socket
from pathlib import Path

from harness.errors import InputError
from harness.system.files import exists_uncached, replace_durably, write_once
from harness.system.locks import try_lock
from harness.system.mounts import Mount, network_mount_of

# On these, both our locks and SQLite's reach other machines, unless a mount option says otherwise.
_KINDS_WITH_GLOBAL_LOCKS = ("nfs", "nfs4", "lustre", "gpfs", "ceph", "gfs2")
_LOCAL_LOCKS = re.compile(r"nolock|nobrl|localflocks?|local_lock=(all|posix|flock)")
_BEEGFS_CLIENTS = Path("/proc/fs/beegfs")
_SHARED_MARK = "shared"  # a file and not a record, since it decides how the database may be opened
_USERS_WORD = "locks-are-global"
_ANY_HOST = "any machine whose locks reach the others"


def is_on_a_network(home: Path) -> bool:
    return network_mount_of(home) is not None


def is_shared(home: Path) -> bool:
    return (home / _SHARED_MARK).exists() or is_on_a_network(home)


def mark_as_shared(home: Path) -> None:
    """Note that other machines use the home, which the machine that exports its disk could not tell."""
    if not (home / _SHARED_MARK).exists():
        (home / _SHARED_MARK).touch()


def check_locks(home: Path) -> None:
    """Refuse this machine if another may be using the home, and the locks of one would not stop the other.

    Each machine mounts the disk in its own way, so the first to come notes in the file `host` who may use the home.
    """
    if (mount := network_mount_of(home)) is None:
        return
    with contextlib.suppress(OSError):  # A disk that is full or read-only is reported by whatever needs to write.
        if (probe := try_lock(home / "probe.lock")) is not None:  # This explains a disk that refuses locks.
            os.close(probe)
    file, host, doubt = home / "host", socket.gethostname(), _doubt_about_locks(home, mount)
    allowed = _first_claim(file, host if doubt else _ANY_HOST)
    if allowed == host:
        if doubt is None:  # The mount has been mended.
            replace_durably(file, _ANY_HOST)
    elif allowed != _ANY_HOST:
        raise InputError(
            f"The locks on {home} may not hold between machines, so only one machine may use it, and that is "
            f"{allowed}. Run this there, where `runtime.executor: slurm` can still submit jobs, or set HARNESS_HOME "
            f"elsewhere. If {allowed} no longer uses it, delete {file}. {doubt or 'The cause is the mount there.'}"
        )
    elif doubt:
        raise InputError(
            f"Other machines use {home}, and the locks of {host} may not reach them. Run this on one of those, or "
            f"set HARNESS_HOME elsewhere. If no other machine uses it, delete {file}. {doubt}"
        )


def _first_claim(file: Path, own: str) -> str:
    """Return the first machine's claim, making ours if there is none."""
    if exists_uncached(file):
        return file.read_text().strip()
    try:
        return write_once(file, own)
    except OSError:
        if own != _ANY_HOST:
            raise
        return own  # With locks that hold, a home on a full disk can still be read and cleared.


def _doubt_about_locks(home: Path, mount: Mount) -> str | None:
    """Return why this machine's locks may not reach others, with the fix, or None if they do."""
    if option := next(filter(_LOCAL_LOCKS.fullmatch, mount.options), None):
        return f"The disk is mounted with {option}. To share the home, have it mounted without that on every machine."
    if mount.kind == "beegfs":
        if _beegfs_has_global_locks():
            return None
        return "BeeGFS keeps locks local. To share the home, have tuneUseGlobalFileLocks set on every machine."
    if mount.kind in _KINDS_WITH_GLOBAL_LOCKS or exists_uncached(home / _USERS_WORD):
        return None
    return (
        f"How {mount.kind} handles locks is not known. If its manual says that both flock and fcntl locks hold "
        f"between machines, create the file {home / _USERS_WORD}, and run any command on the machine that has the home."
    )


def _beegfs_has_global_locks() -> bool:
    """Ask the running clients, one for each mount, since their config file may have been edited after they began."""
    try:
        configs = [file.read_text().splitlines() for file in _BEEGFS_CLIENTS.glob("*/config")]
    except OSError:
        return False
    return bool(configs) and all("tuneUseGlobalFileLocks = 1" in lines for lines in configs)
