"""A checkpoint in memory, whatever its layout. Its tensors are still on disk."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.checkpoint.deferred import StoredTensor, map_leaves
from harness.checkpoint.manifest import Manifest


@dataclass(frozen=True)
class Position:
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
    parts: dict[str, Any] = field(default_factory=dict)
    position: Position | None = None
    counters: list[Position] = field(default_factory=list)  # keys that may or may not be the position
    manifest: Manifest | None = None  # ours only
    notes: list[str] = field(default_factory=list)  # what was converted or passed over
    # The saver's own names for parts, where it chose them. Such parts are paired by fit instead of by order.
    labels: dict[str, str] = field(default_factory=dict)
    wholes: dict[str, Any] = field(default_factory=dict)  # labelled entries that were taken apart, as they were
    single_kinds: set[str] = field(default_factory=set)  # stored under a key that allows only one
    model_holds_others: bool = False  # as a LightningModule holds networks, losses and metrics

    def of_kind(self, kind: str) -> dict[str, Any]:
        return {name: value for name, value in self.parts.items() if name.startswith(f"{kind}/")}

    def stored_tensors(self) -> list[StoredTensor]:
        found: dict[StoredTensor, None] = {}
        map_leaves(self.parts, lambda leaf: found.setdefault(leaf) if isinstance(leaf, StoredTensor) else leaf)
        return list(found)

    def verify(self) -> None:
        """Read every tensor, which checks it against whatever checksum its layout has."""
        for tensor in self.stored_tensors():
            for piece in tensor.pieces:
                piece.read()
