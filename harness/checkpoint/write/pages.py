"""Memory straight from the kernel, and the threads that fill it."""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from harness.ranks import RankInfo

_Item = TypeVar("_Item")
_BYTES_FOR_A_THREAD = 16 << 20
_MOST_THREADS = 8


def new_pages(size: int) -> mmap.mmap | None:
    """Map memory, in huge pages if possible, since touching fresh small pages costs several times a copy."""
    try:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, ValueError):
        return None
    with contextlib.suppress(OSError, AttributeError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def touch(pages: mmap.mmap) -> None:
    """Have the kernel back the pages now. Other threads run meanwhile."""
    ctypes.memset(ctypes.addressof(ctypes.c_char.from_buffer(pages)), 0, len(pages))


def for_each(work: Callable[[_Item], object], items: Sequence[_Item], total_bytes: int) -> None:
    """Do the work on this rank's share of the cores. Training waits, and one core cannot use the memory's speed."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    threads = min(cores // RankInfo.from_environment().local_size, total_bytes // _BYTES_FOR_A_THREAD, _MOST_THREADS)
    remaining = iter(list(items))

    def work_through() -> None:
        for item in remaining:
            work(item)

    if threads < 2:
        return work_through()
    with ThreadPoolExecutor(_MOST_THREADS, thread_name_prefix="copy-helper") as pool:
        helping = [pool.submit(work_through) for _ in range(threads - 1)]
        work_through()
        for each in helping:
            each.result()
    return None


def bytes_to_spread(tensors: Sequence[torch.Tensor]) -> int:
    """Return the tensors' size for `for_each`, or 0 if torch's threads or a device would spread each operation."""
    is_serial = torch.get_num_threads() == 1 and all(tensor.is_cpu for tensor in tensors)
    return sum(each.numel() * each.itemsize for each in tensors) if is_serial else 0  # A sparse one has no `nbytes`.
