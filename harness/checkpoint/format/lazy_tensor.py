"""Leaves of saved state that are not loaded until they are needed, and the walk that loads them."""

import collections
import copy
import io
import math
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from harness.checkpoint.errors import CheckpointError, UntrustedPickle
from harness.checkpoint.format import shards
from harness.checkpoint.format.boxes import Box, overlap

References = Mapping[str, object]  # live objects, which are named instead of saved


@dataclass(frozen=True)
class Piece:
    """A piece is one box of a tensor on disk."""

    offsets: Sequence[int]
    shape: Sequence[int]
    read: Callable[[], torch.Tensor]
    # Reads a range of the first dimension, where the layout allows that. No checksum of ours covers such a read.
    read_rows: Callable[[range], torch.Tensor] | None = None
    check: Callable[[], None] | None = None  # verifies it without holding all of it in memory
    fill: Callable[[memoryview], None] | None = None  # reads it into that memory, and verifies it there

    def rows(self, wanted: range) -> torch.Tensor:
        if self.read_rows is None or len(wanted) == self.shape[0]:
            return self.read()[wanted.start : wanted.stop]
        return self.read_rows(wanted)

    def verify(self) -> None:
        (self.check or self.read)()


@dataclass(eq=False)
class StoredTensor:
    """This tensor is still on disk, in one piece or in shards."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    pieces: Sequence[Piece]
    was_on_cpu: bool = True
    dim_order: Sequence[int] | None = None
    sharding: str | None = None
    # Where the ranks' indexes list the pieces, `pieces` is empty, and this finds those that make up a box.
    find_pieces: Callable[[Box], Iterable[Piece]] | None = None
    preloaded: torch.Tensor | None = None  # handed to the first caller of `read`
    loaded_at: tuple[int, tuple[int, ...]] | None = None  # the address and strides of a live tensor that has it

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def element_size(self) -> int:
        return self.dtype.itemsize

    def read(self) -> torch.Tensor:
        """Return a new tensor, which is on the CPU unless it was preloaded elsewhere."""
        if (tensor := self.preloaded) is not None:
            self.preloaded = None
            return tensor
        if len(self.pieces) == 1 and self.dim_order is None:
            return self.pieces[0].read()
        order = self.dim_order or range(self.ndim)
        return self.read_into(torch.empty_permuted(self.shape, list(order), dtype=self.dtype, device="cpu"))

    def read_into(self, target: torch.Tensor) -> torch.Tensor:
        """Fill `target`. If it is sharded, only this rank's shard is read."""
        local, corner = shards.local(target), shards.corner_of(target)
        if self.loaded_at is not None and self.loaded_at == (local.data_ptr(), local.stride()):
            return target
        box = corner, local.shape
        for piece in self.find_pieces(box) if self.find_pieces else self.pieces:
            if not self.ndim:
                local.copy_(piece.read())
            elif meeting := overlap((piece.offsets, piece.shape), box):
                (rows, *others), space = meeting[0], local[meeting[1]]
                if piece.fill and list(space.shape) == list(piece.shape) and self.can_fill(space):
                    piece.fill(space.detach().view(-1).view(torch.uint8).numpy().data)
                    torch.autograd.graph.increment_version(space)
                else:
                    space.copy_(piece.rows(range(rows.start, rows.stop))[:, *others])
        return target

    def can_fill(self, space: torch.Tensor) -> bool:
        """Return whether the bytes on disk can be read straight into that tensor's memory."""
        is_plain = type(space) is torch.Tensor and not (space.is_conj() or space.is_neg())
        return is_plain and space.is_cpu and space.is_contiguous() and space.dtype == self.dtype

    def read_onto(self, device: torch.device) -> torch.Tensor:
        return self.read() if self.was_on_cpu else self.read().to(device)

    def read_like(self, live: Any) -> torch.Tensor:
        """Return a new tensor. If `live` is sharded, so is the result, and only this rank's shard is read."""
        if self.ndim and shards.is_sharded(live):
            return self.read_into(shards.empty_like(live, self.shape, self.dtype))
        return self.read()


AnyTensor = torch.Tensor | StoredTensor


def loaded(tensor: AnyTensor) -> torch.Tensor:
    return tensor.read() if isinstance(tensor, StoredTensor) else tensor


@dataclass(frozen=True)
class Reference:
    name: str


@dataclass(frozen=True)
class Link:
    """This points to one of the objects that the trial has built. Only the part that holds it can follow it."""

    path: str


@dataclass(frozen=True)
class Pickled:
    """An object of the user's own that only pickle could encode."""

    type_name: str
    raw: bytes = field(repr=False)
    has_links: bool = False  # If so, only the part that holds it can unpickle it.


def map_leaves(tree: Any, convert: Callable[[Any], Any]) -> Any:
    """Return a copy of the containers in `tree`, of the same types, with everything else converted."""
    kind = type(tree)
    if kind in (dict, collections.OrderedDict, collections.defaultdict, collections.Counter):
        mapping = copy.copy(tree)  # keeps a default factory, and a state dict's `_metadata`
        mapping.clear()
        for key, value in tree.items():
            mapping[map_leaves(key, convert)] = map_leaves(value, convert)
        return mapping
    if kind in (list, tuple, set, frozenset):
        return kind(map_leaves(item, convert) for item in tree)
    if kind is collections.deque:
        return collections.deque((map_leaves(item, convert) for item in tree), tree.maxlen)
    return convert(tree)


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf with its path. A list that holds only plain values counts as one leaf."""
    if isinstance(tree, Mapping):
        items: Any = tree.items()
    elif isinstance(tree, list | tuple | collections.deque) and not all(_is_plain(item) for item in tree):
        items = enumerate(tree)
    else:
        yield path, tree
        return
    for key, value in items:
        yield from leaves(value, f"{path}/{key}" if path else str(key))


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, int | float | str)


class Loader:
    """A loader reads the leaves of a tree that are still on disk. What was one tensor stays one."""

    def __init__(self, device: torch.device, references: References, trust_pickle: bool) -> None:
        self._device = device
        self._references = references
        self._trust_pickle = trust_pickle

    def load(
        self, tree: Any, keep_tensors_stored: bool = False, models: Mapping[StoredTensor, torch.Tensor] | None = None
    ) -> Any:
        """Return the tree with its leaves loaded. A tensor that is a key of `models` is sharded like its value."""
        tensors = {stored: stored.read_like(model) for stored, model in (models or {}).items()}

        def load_leaf(leaf: Any) -> Any:
            if isinstance(leaf, StoredTensor) and not keep_tensors_stored:
                if leaf not in tensors:
                    tensors[leaf] = leaf.read_onto(self._device)
                return tensors[leaf]
            if isinstance(leaf, Reference):
                return self._live(leaf.name)
            return self._unpickle(leaf) if isinstance(leaf, Pickled) else leaf

        return map_leaves(tree, load_leaf)

    def _live(self, name: str) -> object:
        if name not in self._references:
            raise CheckpointError(f"The checkpoint refers to the trial's live {name}, and there is none here.")
        return self._references[name]

    def _unpickle(self, pickled: Pickled) -> Any:
        if not self._trust_pickle:
            raise UntrustedPickle("The checkpoint", pickled.type_name)
        if pickled.has_links:
            return pickled
        live = self._live

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, pid: Any) -> object:
                return live(pid)

        return Unpickler(io.BytesIO(pickled.raw)).load()
