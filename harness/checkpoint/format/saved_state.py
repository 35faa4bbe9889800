"""A checkpoint in memory, whatever its layout. Its tensors are still on disk."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.checkpoint.format.lazy_tensor import Piece, StoredTensor, map_leaves
from harness.checkpoint.format.manifest import Manifest
from harness.checkpoint.write.pages import for_each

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
    pieces_to_verify: Callable[[], list[Piece]] | None = None  # where the layout lists them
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
        found: dict[StoredTensor, None] = {}
        everything = [self.parts, *(read() for read in self.own_parts[1:] if self.manifest)]
        map_leaves(everything, lambda leaf: found.setdefault(leaf) if isinstance(leaf, StoredTensor) else leaf)
        return list(found)

    def verify(self, on_progress: Callable[[], None] = lambda: None) -> None:
        """Check every tensor against whatever checksum its layout has. A rank checks only its share of them."""

        def verify(piece: Piece) -> None:
            piece.verify()
            on_progress()

        if self.pieces_to_verify is None:
            for tensor in self.stored_tensors():
                for piece in tensor.pieces:
                    verify(piece)
        else:
            pieces = self.pieces_to_verify()
            for_each(verify, pieces, sum(math.prod(each.shape) for each in pieces))  # An element is a byte at least.
