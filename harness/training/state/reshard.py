"""Gives a rank its own parts of a checkpoint, also when another number of ranks or another backend saved it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from harness.checkpoint.format.lazy_tensor import AnyTensor, Piece, StoredTensor, loaded
from harness.checkpoint.format.saved_state import SavedState
from harness.checkpoint.state.models import some
from harness.checkpoint.state.state_map import BEFORE_CLOSING
from harness.checkpoint.tools.difference import are_equal
from harness.training.data.stream import TrainingStream
from harness.training.live_trial import LiveTrial
from harness.training.metrics import TrainingMetrics

_Parts = dict[str, Any]
_NEVER_COPIED = ("rng", "reducers")  # a copy would draw the same numbers, or count the same batches twice
_GRADIENTS = ("gradients", "pending_gradients")
_MERGED = ("data", "metrics", *_GRADIENTS)


class Regrouping:
    def __init__(
        self, saved: SavedState, live: LiveTrial, stream: TrainingStream, takes: Callable[[str], bool]
    ) -> None:
        self._saved = saved
        self._live = live
        self._stream = stream
        self._takes = takes
        self._rank, self._size = live.ranks.rank, live.ranks.size
        self._saved_size = max(len(saved.own_parts), 1)

    def take_own_parts(self, undoes_closing: bool) -> None:
        """Puts this rank's parts in the place of rank 0's, and notes what could not carry over."""
        saved = self._saved
        if self._rank and saved.own_parts:
            chiefs = saved.own_parts[0]()
            own = saved.own_parts[self._rank]() if self._rank < self._saved_size else chiefs
            saved.parts = {name: part for name, part in saved.parts.items() if name not in chiefs} | own
        if self._rank >= self._saved_size:
            saved.parts = {name: part for name, part in saved.parts.items() if _kind(name) not in _NEVER_COPIED}
        if self._rank == 0:  # its own are in the model, where a hook may edit them
            saved.parts = {name: part for name, part in saved.parts.items() if _kind(name) != "buffers"}
        is_regrouped = self._size != self._saved_size
        if saved.manifest is None:
            self._note_generators(had_any="rng" in saved.parts)
        elif is_regrouped or saved.manifest.runtime.backend != self._live.backend.name:
            everyone = [_as_of(read(), undoes_closing) for read in saved.own_parts]
            self._merge_gradients(everyone)
            if is_regrouped:
                self._merge_data(everyone)
                self._merge_metrics(everyone)
                self._note_generators(had_any=True)
                self._note_own_state(everyone)
        if not is_regrouped and self._stream.is_staggered and self._has_other_batches():
            self._merge_data([_as_of(read(), undoes_closing) for read in saved.own_parts])

    def _has_other_batches(self) -> bool:
        manifest, run, key = self._saved.manifest, self._live.run, "global_batch_size"
        if manifest is None:
            return False
        before = manifest.hyperparameters.get(key), self._saved.parts["sequencer"]["epoch_length"]
        return before != (run.hparams.get(key), run.epoch_length)

    def _put(self, name: str, part: Any) -> None:
        self._saved.parts.pop(BEFORE_CLOSING + name, None)
        self._saved.parts[name] = part

    def _merge_data(self, everyone: Sequence[_Parts]) -> None:
        if self._takes("data"):
            self._put("data", self._stream.inherit([parts["data"] for parts in everyone], self._saved.notes))

    def _merge_metrics(self, everyone: Sequence[_Parts]) -> None:
        if self._takes("metrics"):
            averages = self._live.run.average_training_metrics
            self._put("metrics", TrainingMetrics.inherit([parts["metrics"] for parts in everyone], averages))

    def _merge_gradients(self, everyone: Sequence[_Parts]) -> None:
        """Every rank gets the mean, which is what the next exchange would have made of them."""
        terms: dict[str, list[AnyTensor]] = {}
        for gradients in (parts.get(kind, {}) for parts in everyone for kind in _GRADIENTS):
            for name, gradient in gradients.items():
                terms.setdefault(name, []).append(gradient)
        self._put("gradients", {name: _sum_over(each, len(everyone)) for name, each in terms.items()})
        self._put("pending_gradients", {})

    def _note_generators(self, had_any: bool) -> None:
        if had_any and self._takes("rng") and self._size > self._saved_size:
            self._saved.notes.append(
                f"The random generators of {_span(self._saved_size, self._size)} were not saved, and are newly seeded."
            )
        elif had_any and self._takes("rng") and self._size < self._saved_size:
            self._saved.notes.append(
                f"The saved random generators of {_span(self._size, self._saved_size)} are not used."
            )

    def _note_own_state(self, everyone: Sequence[_Parts]) -> None:
        if self._rank:  # comparing may read much, and once is enough
            return
        names = [n for n in everyone[0] if self._takes(n) and _kind(n) not in (*_MERGED, "rng")]
        if self._size > self._saved_size:
            copied = [
                name for name in names if _kind(name) in ("callbacks", "objects", "dataset") and everyone[0][name]
            ]
            if copied:
                self._saved.notes.append(
                    f"Rank 0's state of {some(copied)} is copied to {_span(self._saved_size, self._size)}."
                )
            return
        dropped = everyone[self._size :]
        lost = [n for n in names if not all(are_equal(everyone[0][n], parts.get(n)) for parts in dropped)]
        if lost:
            self._saved.notes.append(
                f"The state that {_span(self._size, self._saved_size)} had in {some(lost)} is not used."
            )


def _kind(name: str) -> str:
    return name.removeprefix(BEFORE_CLOSING).partition("/")[0]


def _as_of(parts: _Parts, undoes_closing: bool) -> _Parts:
    earlier = {
        name.removeprefix(BEFORE_CLOSING): part for name, part in parts.items() if name.startswith(BEFORE_CLOSING)
    }
    return {name: part for name, part in parts.items() if not name.startswith(BEFORE_CLOSING)} | (
        earlier if undoes_closing else {}
    )


def _span(start: int, stop: int) -> str:
    return f"rank {start}" if stop == start + 1 else f"ranks {start} to {stop - 1}"


def _sum_over(terms: Sequence[AnyTensor], ranks: int) -> AnyTensor:
    """Their sum divided by `ranks`, worked out only when it is read."""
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
