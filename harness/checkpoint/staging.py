"""The copy of the state that a background save writes from."""

import mmap
from collections.abc import Mapping

import torch

from harness.checkpoint.memory import has_room_for
from harness.checkpoint.tensor_file import in_file_order

_SPARE_BYTES = 1 << 20  # so that small state, which varies, does not force a new buffer


class Staging:
    """One buffer, reused by every save, since touching fresh pages costs more than the copy."""

    def __init__(self, ranks_on_this_machine: int) -> None:
        self._ranks = ranks_on_this_machine
        self._buffer: torch.Tensor | None = None

    def copy(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor] | None:
        """Copies that last until the next call, or None if there is no memory for them."""
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._buffer is None or self._buffer.numel() < size:
            self.release()
            # They all ask at once, so each sees the memory that the others are about to take.
            self._buffer = _allocate(size + _SPARE_BYTES) if has_room_for(size * self._ranks) else None
        if self._buffer is None:
            return None
        copies, start = {}, 0
        for name, tensor in in_file_order(tensors):
            space = self._buffer[start : start + tensor.nbytes]
            copies[name] = space.view(tensor.dtype).view(tensor.shape).copy_(tensor)
            start += tensor.nbytes
        return copies

    def release(self) -> None:
        self._buffer = None


def _allocate(size: int) -> torch.Tensor | None:
    try:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError:
        return None
    if hasattr(mmap, "MADV_DONTFORK"):
        pages.madvise(mmap.MADV_DONTFORK)  # or each loader worker would keep an old copy alive
    return torch.frombuffer(pages, dtype=torch.uint8)
