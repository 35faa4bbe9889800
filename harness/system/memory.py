"""This process's memory: whether more fits, and whether the kernel has killed a process for lack of it."""

import contextlib
import resource
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from harness.text import byte_size

_SHARE_OF_FREE_MEMORY = 0.8
_CGROUPS = Path("/sys/fs/cgroup")


class _Layout(NamedTuple):
    """The names that one version of cgroups uses."""

    root: str
    limit: str
    usage: str
    reclaimable: str  # a key in memory.stat
    events: str


_LAYOUTS = {
    "": _Layout("", "memory.max", "memory.current", "inactive_file", "memory.events"),
    "memory": _Layout(
        "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file", "memory.oom_control"
    ),
}


def _cgroups() -> Iterator[tuple[Path, _Layout]]:
    """Yield the groups that this process is in, innermost first. Any of them may be hidden, or have no limit."""
    membership = Path("/proc/self/cgroup")
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controller, group = line.split(":", 2)
        if layout := _LAYOUTS.get(controller):
            relative = Path(group.lstrip("/"))
            yield from ((_CGROUPS / layout.root / level, layout) for level in (relative, *relative.parents))


def _counter(file: Path, name: str) -> int:
    return int(dict(row.split() for row in file.read_text().splitlines())[name])


def _limits() -> Iterator[tuple[int, int]]:
    """Yield each limit, and the bytes left under it. A container or a job is killed at its own limit."""
    machine = psutil.virtual_memory()
    yield machine.total, machine.available
    for folder, layout in _cgroups():
        with contextlib.suppress(OSError, ValueError, KeyError):
            used = int((folder / layout.usage).read_text()) - _counter(folder / "memory.stat", layout.reclaimable)
            limit = int((folder / layout.limit).read_text())
            yield limit, limit - used


def has_room_for(size: int) -> bool:
    return size <= min(left for _, left in _limits()) * _SHARE_OF_FREE_MEMORY


def oom_kills() -> int:
    """Return how many processes the kernel has killed for lack of memory, in the smallest group that counts them."""
    for file in (*(folder / layout.events for folder, layout in _cgroups()), Path("/proc/vmstat")):
        with contextlib.suppress(OSError, ValueError, KeyError):
            return _counter(file, "oom_kill")
    return 0


def peak_of(usage: resource.struct_rusage) -> int:
    """Return the most bytes that a process has held, or the largest of the children that it has waited for."""
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def peak_of_children() -> int:
    """Return the most bytes that any one descendant held, of those that have ended and been waited for."""
    return peak_of(resource.getrusage(resource.RUSAGE_CHILDREN))


def describe_use(peak: int) -> str:
    return f"{byte_size(peak)} of the {byte_size(min(limit for limit, _ in _limits()))} that it could have"
