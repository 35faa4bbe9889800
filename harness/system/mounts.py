"""The mount that holds a path."""

import re
from dataclasses import dataclass
from pathlib import Path

import psutil

# The local kinds are listed, and not the others, so that an unknown kind is treated with care.
_LOCAL_KINDS = re.compile(
    r"ext[234]|xfs|btrfs|zfs|f2fs|bcachefs|jfs|reiserfs|nilfs2|ufs|apfs|hfs(plus)?|ntfs3?|vfat|exfat|msdos|fuseblk"
    r"|(dev)?tmpfs|ramfs|rootfs|overlay|fuse\.fuse-overlayfs|aufs|ecryptfs|wslfs|lxfs"
)


@dataclass(frozen=True)
class Mount:
    kind: str
    options: list[str]


def network_mount_of(path: Path) -> Mount | None:
    """Return the mount that holds the path, or None if that is known to be a local disk."""
    mounts = [each for each in psutil.disk_partitions(all=True) if path.is_relative_to(each.mountpoint)]
    mount = max(reversed(mounts), key=lambda each: len(each.mountpoint), default=None)  # a later one hides an earlier
    if mount is None or _LOCAL_KINDS.fullmatch(mount.fstype):
        return None
    return Mount(mount.fstype, mount.opts.split(","))
