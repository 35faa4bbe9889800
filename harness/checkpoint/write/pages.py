"""Memory straight from the kernel, and the threads that fill it."""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")
_WORTH_A_THREAD_BYTES = 32 << 20


def new_pages(size: int) -> mmap.mmap | None:
    """Map memory, in huge pages if possible, since touching fresh small pages costs several times a copy."""
    try:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError:
        return None
    with contextlib.suppress(OSError, AttributeError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def touch(pages: mmap.mmap) -> None:
    """Have the kernel back the pages now. Other threads run meanwhile."""
    ctypes.memset(ctypes.addressof(ctypes.c_char.from_buffer(pages)), 0, len(pages))


def for_each(work: Callable[[_Item], object], items: Sequence[_Item], total_bytes: int) -> None:
    """Do the work, on two threads if that pays. Training waits, and one core cannot use all of the memory's speed."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    remaining = iter(list(items))

    def work_through() -> None:
        for item in remaining:
            work(item)

    if total_bytes < _WORTH_A_THREAD_BYTES or cores < 2:
        return work_through()
    with ThreadPoolExecutor(1, thread_name_prefix="copy-helper") as thread:
        helping = thread.submit(work_through)
        work_through()
        return helping.result()
