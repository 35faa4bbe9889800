"""Whether other machines may use a home, and whether its disk's locks reach them."""

import re
import socket
from dataclasses import dataclass
from pathlib import Path

from harness.errors import InputError
from harness.files import write_once

_MOUNTS = Path("/proc/self/mounts")
_ON_A_NETWORK = re.compile(r"nfs|cifs|smb|lustre|gpfs|beegfs|ceph|panfs|wekafs|afs|9p|ocfs2|gfs2|virtiofs|fuse(\.|$)")
_LOCAL_LOCKS = re.compile(r"nolock|nobrl|localflock|local_lock=(all|posix|flock)")
_SHARED_MARK = "shared"


@dataclass(frozen=True)
class _Mount:
    kind: str = ""
    options: tuple[str, ...] = ()

    @property
    def is_on_a_network(self) -> bool:
        return _ON_A_NETWORK.match(self.kind) is not None


def _mount_of(path: Path, table: str) -> _Mount:
    found, depth = _Mount(), -1
    for _, place, kind, options, *_ in (row for row in map(str.split, table.splitlines()) if len(row) >= 4):
        folder = Path(re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), place))
        if path.is_relative_to(folder) and len(folder.parts) >= depth:  # a later mount hides an earlier one
            found, depth = _Mount(kind, tuple(options.split(","))), len(folder.parts)
    return found


def _table() -> str:
    return _MOUNTS.read_text(errors="surrogateescape") if _MOUNTS.exists() else ""


def is_on_a_network(home: Path, table: str | None = None) -> bool:
    return _mount_of(home, table or _table()).is_on_a_network


def is_shared(home: Path) -> bool:
    return (home / _SHARED_MARK).exists() or is_on_a_network(home)


def mark_as_shared(home: Path) -> None:
    """The machine that exports a disk sees it as a local one."""
    if not (home / _SHARED_MARK).exists():
        (home / _SHARED_MARK).touch()


def check_locks(home: Path, table: str | None = None) -> None:
    """Where a lock holds on one machine only, the home's database and scheduler are kept to that one."""
    mount = _mount_of(home, table or _table())
    option = next(filter(_LOCAL_LOCKS.fullmatch, mount.options), None) if mount.is_on_a_network else None
    if option is not None and (owner := write_once(home / "host", socket.gethostname())) != socket.gethostname():
        raise InputError(
            f"{home} is mounted with {option}, so only one machine may use it, and that is {owner}. "
            f"Run this there, or set HARNESS_HOME elsewhere. If {owner} no longer uses it, delete {home / 'host'}."
        )
