"""The copy of the state that a background save writes from."""

import contextlib
import ctypes
import mmap
import threading
from collections.abc import Mapping, Set

import torch

from harness.checkpoint.format.tensor_file import in_file_order
from harness.checkpoint.write.gpu_copy import GpuCopy
from harness.checkpoint.write.pages import bytes_to_spread, for_each, new_pages
from harness.system.memory import has_room_for

_SPARE_BYTES = 1 << 20  # so that small state, which varies, does not force new pages
_BYTES_AT_A_TIME = 8 << 20
_ROOM_TO_GROW = 4  # an optimizer's state comes later. Pages that are never touched cost nothing


class Staging:
    """Every save reuses one buffer, since touching fresh pages costs more than the copy."""

    def __init__(self, ranks_on_this_machine: int, device: torch.device) -> None:
        self._ranks = ranks_on_this_machine
        self._buffer: torch.Tensor | None = None
        self._reserved = self._touched = 0
        self.gpu = GpuCopy(device) if device.type == "cuda" else None

    def prepare(self, size: int, is_needed_now: threading.Event) -> None:
        """Have the kernel back that many bytes ahead of a save. One that comes sooner does the rest, on all cores."""
        if self._reserve(size):
            assert self._buffer is not None
            while self._touched < self._reserved and not is_needed_now.is_set():
                count = min(self._reserved - self._touched, _BYTES_AT_A_TIME)
                ctypes.memset(self._buffer.data_ptr() + self._touched, 0, count)  # This releases the GIL.
                self._touched += count

    def _reserve(self, size: int) -> bool:
        """Make the buffer hold that many bytes, and return whether there is memory for them."""
        if size <= self._touched and self._buffer is not None:
            return True
        size += _SPARE_BYTES
        if self._buffer is None or self._buffer.numel() < size:
            self.release()
            self._buffer = _allocate(size * _ROOM_TO_GROW)
            self._buffer = _allocate(size) if self._buffer is None else self._buffer
        # All ranks ask at once, so each counts the memory that the others are about to take.
        if self._buffer is None or not has_room_for((size - self._touched) * self._ranks):
            self.release()
            return False
        self._reserved = size
        if self.gpu is not None:
            self.gpu.pin(self._buffer[:size])  # This touches the pages too.
            self._touched = size
        return True

    def copy(self, tensors: Mapping[str, torch.Tensor], only_stepped: Set[int]) -> dict[str, torch.Tensor] | None:
        """Return copies that last until the next call, or None if there is no memory for them.

        Those from a GPU are complete only after `gpu.finish`. `GpuCopy.begin` explains `only_stepped`.
        """
        size = sum(tensor.nbytes for tensor in tensors.values())
        if not self._reserve(size):
            return None
        assert self._buffer is not None
        copies, start = {}, 0
        for name, tensor in in_file_order(tensors):
            copies[name] = self._buffer[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            start += tensor.nbytes
        pairs = [(copy, tensors[name]) for name, copy in copies.items()]
        if self.gpu is not None:
            pairs = self.gpu.begin(pairs, only_stepped)
        for_each(lambda pair: pair[0].copy_(pair[1]), pairs, bytes_to_spread([source for _, source in pairs]))
        self._touched = max(self._touched, size)
        return copies

    def release(self) -> None:
        if self.gpu is not None:
            self.gpu.unpin()
        self._buffer, self._touched = None, 0


def _allocate(size: int) -> torch.Tensor | None:
    if (pages := new_pages(size)) is None:
        return None
    with contextlib.suppress(AttributeError):
        pages.madvise(mmap.MADV_DONTFORK)  # or each loader worker would keep an old copy alive
    return torch.frombuffer(pages, dtype=torch.uint8)
