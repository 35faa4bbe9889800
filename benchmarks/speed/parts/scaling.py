"""What ten times the ranks cost each rank, and the one that commits."""

import gc
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from programs import many_ranks
from table import Row

TENSORS, ROWS_OF_A_SHARD = 300, 4


def _seconds(size: int) -> tuple[float, float, float]:
    """Return the processor time of a rank's save, of its resume, and of the committer's save."""
    rows = ROWS_OF_A_SHARD * size
    gc.collect()
    gc.disable()  # One rank would pay for walking through the objects of all.
    with tempfile.TemporaryDirectory() as folder:
        saving = many_ranks.on_each_rank(size, lambda ranks: many_ranks.save(ranks, Path(folder), TENSORS, rows))
        resuming = many_ranks.on_each_rank(size, lambda ranks: many_ranks.resume(ranks, Path(folder), rows))
    gc.enable()
    return statistics.median(saving[1:]), statistics.median(resuming), saving[0]


def rows() -> Iterator[Row]:
    measures = "A rank's sharded save", "A rank's sharded resume", "The committer's sharded save"
    for measure, few, many, target in zip(measures, _seconds(100), _seconds(1000), (1.25, 1.25, 10), strict=True):
        yield Row(f"{measure} at 1,000 ranks, simulated", f"at 100, {few * 1e3:.0f} ms", many / few, target)
