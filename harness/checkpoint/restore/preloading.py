"""Reads the bulk of a checkpoint once: straight to where it will stay, and verified there.

If it turns out damaged, only weights have been overwritten, and the next checkpoint overwrites all of those again.
"""

import mmap
import threading
from collections.abc import Iterable, Mapping

import torch

from harness.checkpoint.format.lazy_tensor import StoredTensor, leaves
from harness.checkpoint.format.saved_state import SavedState
from harness.checkpoint.format.tensor_file import raw_bytes
from harness.checkpoint.write.pages import for_each, new_pages, touch

Destinations = Mapping[StoredTensor, torch.Tensor | None]  # a live tensor, or None for new memory
_ALIGNMENT = 64  # torch's own
_WORTH_HUGE_PAGES_BYTES = 1 << 20


class PrefaultedBuffer:
    """This is new memory for the optimizers' state. Touching it costs as much as reading, so that begins at once."""

    def __init__(self, saved: SavedState) -> None:
        slots = {leaf for _, leaf in leaves(saved.of_kind("optimizers")) if isinstance(leaf, StoredTensor)}
        size = sum(_aligned_size(tensor) for tensor in slots if _is_worth_huge_pages(tensor))
        self._pages = new_pages(size) if size else None
        self._touching = threading.Thread(target=touch, args=[self._pages], name="prefault", daemon=True)
        if self._pages is not None:
            self._touching.start()

    def release(self) -> None:
        self._pages = None

    def take(self, size: int) -> mmap.mmap | None:
        pages, self._pages = self._pages, None
        if pages is not None:
            self._touching.join()
            if len(pages) == size:
                return pages
        return new_pages(size) if size else None


def preload(
    destinations: Destinations, everything: Iterable[StoredTensor], device: torch.device, buffer: PrefaultedBuffer
) -> None:
    """Read tensors into their destinations. Raise DamagedCheckpoint unless all of `everything` is intact."""
    stored = [tensor for tensor in everything if tensor in destinations or not tensor.is_verified]
    spaces = _allocate([t for t in stored if destinations.get(t, ()) is None and _is_worth_huge_pages(t)], buffer)

    def load(tensor: StoredTensor) -> None:
        if tensor not in destinations:
            for piece in tensor.pieces:
                piece.verify()
        elif (live := destinations[tensor]) is not None:
            if not _try_to_fill(tensor, live):
                tensor.read_into(live)
            tensor.loaded_at = live.data_ptr(), live.stride()
        elif tensor in spaces and _try_to_fill(tensor, spaces[tensor]):
            tensor.preloaded = spaces[tensor]
        else:
            tensor.preloaded = tensor.read_onto(device)

    # A tensor that passes through the host on its way is in memory twice, so only one may at a time.
    in_place = [t for t in stored if t in spaces or t not in destinations or _can_fill(t, destinations[t])]
    for_each(load, in_place, sum(tensor.nbytes for tensor in in_place))
    for tensor in sorted(set(stored).difference(in_place), key=lambda each: -each.nbytes):
        load(tensor)


def _is_one_plain_chunk(tensor: StoredTensor) -> bool:
    return len(tensor.pieces) == 1 and tensor.dim_order is None and tensor.pieces[0].fill is not None


def _can_fill(tensor: StoredTensor, target: torch.Tensor | None) -> bool:
    if target is None or not (_is_one_plain_chunk(tensor) and target.is_cpu and target.is_contiguous()):
        return False
    return target.dtype == tensor.dtype and not (target.is_conj() or target.is_neg())


def _try_to_fill(tensor: StoredTensor, target: torch.Tensor) -> bool:
    fill = tensor.pieces[0].fill if _can_fill(tensor, target) else None
    if fill is not None:
        fill(raw_bytes(target))
        torch.autograd.graph.increment_version(target)
    return fill is not None


def _is_worth_huge_pages(tensor: StoredTensor) -> bool:
    return _is_one_plain_chunk(tensor) and tensor.was_on_cpu and tensor.nbytes >= _WORTH_HUGE_PAGES_BYTES


def _aligned_size(tensor: StoredTensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT


def _allocate(large: list[StoredTensor], buffer: PrefaultedBuffer) -> dict[StoredTensor, torch.Tensor]:
    """Allocate the tensors in one mapping, each with a storage of its own."""
    sizes = [_aligned_size(tensor) for tensor in large]
    if (pages := buffer.take(sum(sizes))) is None:
        return {}
    spaces, start = {}, 0
    for tensor, size in zip(large, sizes, strict=True):
        flat = torch.frombuffer(pages, dtype=tensor.dtype, count=tensor.nbytes // tensor.dtype.itemsize, offset=start)
        spaces[tensor], start = flat.view(tensor.shape).detach(), start + size
    return spaces
