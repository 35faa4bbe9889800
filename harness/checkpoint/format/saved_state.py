"""A checkpoint in memory, whatever its layout. Its tensors are still on disk."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.checkpoint.format.lazy_tensor import Piece, StoredTensor, map_leaves
from harness.checkpoint.format.manifest import Manifest
from harness.checkpoint.write.write_plan import balance_by_size

_UNUSED_FILES = "These files are not used: "


@dataclass(frozen=True)
class SavedPosition:
    """This says how far a checkpoint had trained, and which file or key tells so."""

    count: int
    source: str
    counts_steps: bool = False  # optimizer steps, each of which may be several batches

    def batches(self, aggregation_frequency: int) -> int:
        return self.count * aggregation_frequency if self.counts_steps else self.count


@dataclass
class SavedState:
    path: Path
    layout: str
    # Another tool's state, under Determined's keys of any era. `upgrade` turns it into parts.
    fields: dict[str, Any] = field(default_factory=dict)
    parts: dict[str, Any] = field(default_factory=dict)  # what all ranks share, and rank 0's own
    own_parts: list[Callable[[], dict[str, Any]]] = field(default_factory=list)  # reads each rank's, where known
    indexed_tensors: list[StoredTensor] | None = None  # all that it holds, where the layout lists them
    position: SavedPosition | None = None
    counters: list[SavedPosition] = field(default_factory=list)  # keys that may or may not be the position
    manifest: Manifest | None = None  # only our own format has one
    hyperparameters: Any = None  # where the layout has a place for them
    notes: list[str] = field(default_factory=list)  # what was converted or passed over
    # The saver's own names for parts, where it chose them. Such parts are paired by fit instead of by order.
    labels: dict[str, str] = field(default_factory=dict)
    wholes: dict[str, Any] = field(default_factory=dict)  # labelled entries that were taken apart, as they were
    single_kinds: set[str] = field(default_factory=set)  # stored under a key that allows only one
    model_holds_others: bool = False  # as a LightningModule holds networks, losses and metrics
    adapter: dict[str, Any] | None = None  # PEFT's settings, if the first model is only an adapter
    files: set[Path] = field(default_factory=set)  # what the layout has read, if the checkpoint is a folder
    unused_files: list[str] = field(default_factory=list)

    def note_unused_files(self, names: list[str]) -> None:
        self.notes = [note for note in self.notes if not note.startswith(_UNUSED_FILES)]
        self.unused_files = names
        if names:
            self.notes.append(f"{_UNUSED_FILES}{', '.join(names)}.")

    def note_as_used(self, file: Path) -> None:
        self.note_unused_files([name for name in self.unused_files if name != file.name])

    def of_kind(self, kind: str) -> dict[str, Any]:
        return {name: value for name, value in self.parts.items() if name.startswith(f"{kind}/")}

    def stored_tensors(self) -> list[StoredTensor]:
        if self.indexed_tensors is not None:
            return self.indexed_tensors
        found: dict[StoredTensor, None] = {}
        map_leaves(self.parts, lambda leaf: found.setdefault(leaf) if isinstance(leaf, StoredTensor) else leaf)
        return list(found)

    def share_of_pieces(self, rank: int, ranks: int) -> Iterator[Piece]:
        """Return this rank's pieces to verify. Between them, the ranks get every piece of every tensor once."""
        sizes = {
            (t, i): math.prod(p.shape) * t.dtype.itemsize for t in self.stored_tensors() for i, p in enumerate(t.pieces)
        }
        readers = balance_by_size(sizes, [0] * ranks)
        return (tensor.pieces[index] for tensor, index in sizes if readers[tensor, index] == rank)

    def verify(self) -> None:
        """Read every tensor, which checks it against whatever checksum its layout has."""
        for piece in self.share_of_pieces(0, 1):
            piece.verify()
