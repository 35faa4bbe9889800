"""Whether a second copy of the state fits in this process's memory."""

from collections.abc import Iterator
from pathlib import Path

import psutil

_SHARE_OF_FREE_MEMORY = 0.8
_CGROUPS = Path("/sys/fs/cgroup")
# By controller name: its folder, its limit, its usage, and the part of that which can be reclaimed.
_CGROUP_FILES = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def has_room_for(size: int) -> bool:
    free = min([psutil.virtual_memory().available, *_cgroup_headrooms()])
    return size <= free * _SHARE_OF_FREE_MEMORY


def _cgroup_headrooms() -> Iterator[int]:
    """Yield the bytes left under each limit. A container or a job is killed there, whatever the machine has free."""
    membership = Path("/proc/self/cgroup")
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        root, limit, usage, reclaimable = _CGROUP_FILES[controller]
        relative = Path(group.lstrip("/"))
        for folder in (_CGROUPS / root / level for level in (relative, *relative.parents)):
            try:
                counters = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                used = int((folder / usage).read_text()) - int(counters[reclaimable])
                yield int((folder / limit).read_text()) - used
            except (OSError, ValueError, KeyError):
                continue  # this level is hidden, or its limit is "max"
