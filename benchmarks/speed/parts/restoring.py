"""Restoring 1 GB of weights and Adam's moments, on one rank and on two."""

from collections.abc import Iterator
from typing import Any

from table import Notes, Row, on_ranks, run

from parts.saving import LAYOUTS, ROUNDS, STATE, row_of


def resumes(count: int, backend: str | None = None, **data: Any) -> Notes:
    return run("large:Resuming", (count + 1) * (2 if backend else 1), data=data, **on_ranks(backend))


def rows() -> Iterator[Row]:
    found = {backend: resumes(1 + ROUNDS, backend, compares=True, **STATE) for backend in LAYOUTS}
    for backend, notes in found.items():
        floor, peers = (
            ("read", "reading and hashing on all cores"),
            ("DCP", "torch.load", "torch.load(mmap=True), unverified,"),
        )
        yield row_of(f"A verified restore, {LAYOUTS[backend]}", notes, "restore", floor, 1.2, *peers)
    allowed, used = 4 * STATE["elements"] * (1 + STATE["tensors"] / 10), max(found[None]["restoring memory"])
    yield Row("Extra memory while restoring", "the largest tensor plus 10%", used / allowed, 1)
