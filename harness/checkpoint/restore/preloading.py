"""Reads the bulk of a checkpoint on several threads, straight to where it will stay."""

import mmap
import threading
from collections.abc import Mapping

import torch

from harness.checkpoint.format.lazy_tensor import StoredTensor, leaves
from harness.checkpoint.format.saved_state import SavedState
from harness.checkpoint.write.pages import for_each, new_pages, touch

Destinations = Mapping[StoredTensor, torch.Tensor | None]  # a live tensor, or None for new memory
_ALIGNMENT = 64  # torch's own
_WORTH_HUGE_PAGES_BYTES = 1 << 20


class PrefaultedBuffer:
    """New memory for the optimizers' state. Touching it costs as much as reading, so that begins at once."""

    def __init__(self, saved: SavedState) -> None:
        slots = {leaf for _, leaf in leaves(saved.of_kind("optimizers")) if isinstance(leaf, StoredTensor)}
        size = sum(_aligned_size(tensor) for tensor in slots if _is_worth_huge_pages(tensor))
        self._pages = new_pages(size)
        self._touching = threading.Thread(target=touch, args=[self._pages], name="prefault", daemon=True)
        if self._pages is not None:
            self._touching.start()

    def take(self, size: int) -> mmap.mmap | None:
        pages, self._pages = self._pages, None
        if pages is not None:
            self._touching.join()
            if len(pages) == size:
                return pages
        return new_pages(size)


def preload(destinations: Destinations, buffer: PrefaultedBuffer | None) -> None:
    """Read those of the tensors that need no copy on their way. Any other is in memory twice, and so is read alone."""
    spaces = _allocate([t for t, live in destinations.items() if live is None and _is_worth_huge_pages(t)], buffer)
    in_place = {t: live for t, live in destinations.items() if live is not None and _fits(t, live)}

    def load(tensor: StoredTensor) -> None:
        if tensor in spaces:
            tensor.preloaded = tensor.read_into(spaces[tensor])
        else:
            live = tensor.read_into(in_place[tensor])
            tensor.loaded_at = live.data_ptr(), live.stride()

    tensors = [*in_place, *spaces]
    for_each(load, tensors, sum(tensor.nbytes for tensor in tensors))


def _is_one_plain_chunk(tensor: StoredTensor) -> bool:
    return len(tensor.pieces) == 1 and tensor.dim_order is None and tensor.pieces[0].fill is not None


def _fits(tensor: StoredTensor, live: torch.Tensor) -> bool:
    return _is_one_plain_chunk(tensor) and tensor.can_fill(live)


def _is_worth_huge_pages(tensor: StoredTensor) -> bool:
    return _is_one_plain_chunk(tensor) and tensor.was_on_cpu and tensor.nbytes >= _WORTH_HUGE_PAGES_BYTES


def _aligned_size(tensor: StoredTensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT


def _allocate(large: list[StoredTensor], buffer: PrefaultedBuffer | None) -> dict[StoredTensor, torch.Tensor]:
    """Allocate the tensors in one mapping, each with a storage of its own."""
    sizes = [_aligned_size(tensor) for tensor in large]
    take = buffer.take if buffer else new_pages
    if (pages := take(sum(sizes))) is None:
        return {}
    spaces, start = {}, 0
    for tensor, size in zip(large, sizes, strict=True):
        flat = torch.frombuffer(pages, dtype=tensor.dtype, count=tensor.nbytes // tensor.dtype.itemsize, offset=start)
        spaces[tensor], start = flat.view(tensor.shape).detach(), start + size
    return spaces
