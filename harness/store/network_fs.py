"""Whether other machines may use a home, and whether its disk's locks reach them."""

import re
import socket
from pathlib import Path

import psutil

from harness.errors import InputError
from harness.files import write_once

_ON_A_NETWORK = re.compile(r"nfs|cifs|smb|lustre|gpfs|beegfs|ceph|panfs|wekafs|afs|9p|ocfs2|gfs2|virtiofs|fuse(\.|$)")
_LOCAL_LOCKS = re.compile(r"nolock|nobrl|localflock|local_lock=(all|posix|flock)")
_SHARED_MARK = "shared"  # a file and not a record, since it decides how the database may be opened


def _network_mount_options(path: Path) -> list[str] | None:
    """Return the options of the mount that holds the path, or None if that is a local disk."""
    mounts = [each for each in psutil.disk_partitions(all=True) if path.is_relative_to(each.mountpoint)]
    mount = max(reversed(mounts), key=lambda each: len(each.mountpoint), default=None)  # a later one hides an earlier
    return mount.opts.split(",") if mount and _ON_A_NETWORK.match(mount.fstype) else None


def is_on_a_network(home: Path) -> bool:
    return _network_mount_options(home) is not None


def is_shared(home: Path) -> bool:
    return (home / _SHARED_MARK).exists() or is_on_a_network(home)


def mark_as_shared(home: Path) -> None:
    """Note that other machines use the home, which the machine that exports its disk could not tell."""
    if not (home / _SHARED_MARK).exists():
        (home / _SHARED_MARK).touch()


def check_locks(home: Path) -> None:
    """Restrict the home to one machine if the locks on its disk do not work between machines."""
    option = next(filter(_LOCAL_LOCKS.fullmatch, _network_mount_options(home) or ()), None)
    if option is not None and (owner := write_once(home / "host", socket.gethostname())) != socket.gethostname():
        raise InputError(
            f"{home} is mounted with {option}, so only one machine may use it, and that is {owner}. "
            f"Run this there, or set HARNESS_HOME elsewhere. If {owner} no longer uses it, delete {home / 'host'}."
        )
