"""Gives a rank its own parts of a checkpoint, also when another number of ranks or another backend saved it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from harness.checkpoint.format.lazy_tensor import AnyTensor, Piece, StoredTensor, loaded
from harness.checkpoint.format.saved_state import SavedState
from harness.checkpoint.state.state_map import BEFORE_CLOSING
from harness.checkpoint.tools.difference import are_equal
from harness.text import abbreviate
from harness.training.backends.single import SingleProcess

_Parts = dict[str, Any]
Merger = Callable[[list[Any]], Any]  # from every saved rank's state of one part to this rank's
_NEVER_COPIED = ("rng", "reducers")  # a copy would draw the same numbers, or count the same batches twice
_GRADIENTS = ("gradients", "pending_gradients")


class Resharder:
    def __init__(
        self, saved: SavedState, backend: SingleProcess, takes: Callable[[str], bool], undoes_closing: bool
    ) -> None:
        self._saved = saved
        self._backend = backend
        self._takes = takes
        self._undoes_closing = undoes_closing
        self._rank, self._size = backend.distributed.rank, backend.distributed.size
        self._saved_size = max(len(saved.own_parts), 1)
        self.is_resized = self._size != self._saved_size

    def take_own_parts(self, mergers: Mapping[str, Merger]) -> None:
        """Put this rank's parts in the place of rank 0's, and note what could not carry over."""
        saved = self._saved
        if self._rank and saved.own_parts:
            chiefs = saved.own_parts[0]()
            own = saved.own_parts[self._rank]() if self._rank < self._saved_size else chiefs
            saved.parts = {name: part for name, part in saved.parts.items() if name not in chiefs} | own
        if self._rank >= self._saved_size:
            saved.parts = {name: part for name, part in saved.parts.items() if _kind(name) not in _NEVER_COPIED}
        if self._rank == 0:  # its own are in the model, where a hook may edit them
            saved.parts = {name: part for name, part in saved.parts.items() if _kind(name) != "buffers"}
        if saved.manifest is None:
            if "rng" in saved.parts:
                self._note_generators()
        elif self.is_resized:
            self._merge_gradients()
            for name, merger in mergers.items():
                self.merge(name, merger)
            self._note_generators()
            self._note_own_state(accounted_for=(*mergers, *_GRADIENTS, "rng"))
        elif saved.manifest.runtime.backend != self._backend.name:
            self._merge_gradients()

    def merge(self, name: str, merger: Merger) -> None:
        if self._takes(name):
            self._put(name, merger([parts[name] for parts in self._saved_ranks]))

    @functools.cached_property
    def _saved_ranks(self) -> list[_Parts]:
        halves = [split_off_before_closing(read()) for read in self._saved.own_parts]
        return [parts | earlier if self._undoes_closing else parts for parts, earlier in halves]

    def _put(self, name: str, part: Any) -> None:
        self._saved.parts.pop(BEFORE_CLOSING + name, None)
        self._saved.parts[name] = part

    def _merge_gradients(self) -> None:
        """Give every rank the mean, which is what the next exchange would have made of the gradients."""
        terms: dict[str, list[AnyTensor]] = {}
        for gradients in (parts.get(kind, {}) for parts in self._saved_ranks for kind in _GRADIENTS):
            for name, gradient in gradients.items():
                terms.setdefault(name, []).append(gradient)
        self._put("gradients", {name: _sum_over(each, self._saved_size) for name, each in terms.items()})
        self._put("pending_gradients", {})

    def _note_generators(self) -> None:
        notes, ranks = self._saved.notes, _span(self._size, self._saved_size)
        if self._takes("rng") and self._size > self._saved_size:
            notes.append(f"The random generators of {ranks} were not saved, and are newly seeded.")
        elif self._takes("rng") and self._size < self._saved_size:
            notes.append(f"The saved random generators of {ranks} are not used.")

    def _note_own_state(self, accounted_for: Sequence[str]) -> None:
        if self._rank:  # comparing may read much, and once is enough
            return
        notes, ranks = self._saved.notes, _span(self._size, self._saved_size)
        chief, dropped = self._saved_ranks[0], self._saved_ranks[self._size :]
        names = [name for name in chief if self._takes(name) and _kind(name) not in accounted_for]
        if dropped:
            lost = [name for name in names if not all(are_equal(chief[name], parts.get(name)) for parts in dropped)]
            if lost:
                notes.append(f"The state that {ranks} had in {abbreviate(lost, most=4)} is not used.")
        elif copied := [name for name in names if _kind(name) in ("callbacks", "objects", "dataset") and chief[name]]:
            notes.append(f"Rank 0's state of {abbreviate(copied, most=4)} is copied to {ranks}.")


def _kind(name: str) -> str:
    return name.removeprefix(BEFORE_CLOSING).partition("/")[0]


def split_off_before_closing(parts: _Parts) -> tuple[_Parts, _Parts]:
    """Return the parts as they were saved, and the earlier state of those that closing the trial changed."""
    earlier = {n.removeprefix(BEFORE_CLOSING): part for n, part in parts.items() if n.startswith(BEFORE_CLOSING)}
    return {name: part for name, part in parts.items() if not name.startswith(BEFORE_CLOSING)}, earlier


def _span(size: int, other_size: int) -> str:
    """Name the ranks that only the larger of two groups has."""
    start, stop = sorted((size, other_size))
    return f"rank {start}" if stop == start + 1 else f"ranks {start} to {stop - 1}"


def _sum_over(terms: Sequence[AnyTensor], ranks: int) -> AnyTensor:
    """Return the sum of the terms divided by `ranks`, as a tensor that is computed only when it is read."""
    first = terms[0]
    if len(terms) == ranks and all(term is first for term in terms):  # a sharded one, which is averaged already
        return first

    def read() -> torch.Tensor:
        return functools.reduce(
            torch.add, (loaded(term).to(torch.promote_types(term.dtype, torch.float32)) / ranks for term in terms)
        )

    if isinstance(first, torch.Tensor):  # sparse
        return read()
    dtype = torch.promote_types(first.dtype, torch.float32)
    return StoredTensor(dtype, first.shape, [Piece([0] * first.ndim, first.shape, read)])
