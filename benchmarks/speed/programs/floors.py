"""The best plain code for copying, writing and reading a state, on all the cores that a rank has."""

import contextlib
import mmap
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import xxhash

from programs.notes import timed

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
CORES = max(len(os.sched_getaffinity(0)) // RANKS, 1)
_BLOCK = 8 << 20


def wait_for_all_ranks() -> float:
    """Return the time at which the last rank has arrived."""
    if RANKS > 1:
        dist.barrier()
    return time.perf_counter()


def timed_together(function: Callable[..., object], *arguments: Any, **options: Any) -> float:
    began = wait_for_all_ranks()
    function(*arguments, **options)
    return wait_for_all_ranks() - began


@contextlib.contextmanager
def on_all_cores() -> Iterator[None]:
    """Let torch spread each operation, which is how the peers get their cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(CORES)
    yield
    torch.set_num_threads(before)


def _spread(work: Callable[[int], object], count: int) -> None:
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(work, range(count)))


class Copy:
    """A copy of some tensors in one buffer of huge pages, which has been touched."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        sizes = [each.numel() for each in tensors]
        self._pages = mmap.mmap(-1, (4 * sum(sizes) // _BLOCK + 1) * _BLOCK, flags=mmap.MAP_PRIVATE)
        self._pages.madvise(mmap.MADV_HUGEPAGE)
        self._copies = torch.frombuffer(self._pages, dtype=torch.float32).zero_()[: sum(sizes)].split(sizes)

    def renew(self, tensors: Sequence[torch.Tensor]) -> None:
        _spread(lambda index: self._copies[index].copy_(tensors[index]), len(tensors))

    def write(self, path: Path, is_direct: bool) -> float:
        """Write it durably, through the page cache or past it, and return how long that took."""
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | (os.O_DIRECT if is_direct else 0))
        with memoryview(self._pages) as content, os.fdopen(descriptor):
            seconds = sum(
                timed(os.write, descriptor, content[at : at + _BLOCK]) for at in range(0, len(content), _BLOCK)
            )
            return seconds + timed(os.fsync, descriptor)


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.view(torch.uint8).numpy().data


def write_tensors(tensors: Sequence[torch.Tensor], path: Path) -> None:
    with path.open("wb") as file:
        file.writelines(map(_bytes_of, tensors))


def read_and_hash(tensors: Sequence[torch.Tensor], path: Path) -> None:
    """Read tensors of one size into place, and hash each."""

    def read(index: int) -> None:
        os.preadv(file.fileno(), [space := _bytes_of(tensors[index])], index * len(space))
        xxhash.xxh3_64_intdigest(space)

    with path.open("rb") as file:
        _spread(read, len(tensors))


class PeakMemory:
    def __init__(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        self._at_first = self._bytes("VmRSS")

    def growth(self) -> int:
        return self._bytes("VmHWM") - self._at_first

    def peak_over_now(self) -> int:
        return self._bytes("VmHWM") - self._bytes("VmRSS")

    @staticmethod
    def _bytes(field: str) -> int:
        return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024
