"""Saving 1 GB of weights and Adam's moments, on one rank and on two."""

import itertools
import statistics
from collections.abc import Iterator
from typing import Any

from table import Notes, Row, on_ranks, ratio, run

ROUNDS = 5
STATE: dict[str, Any] = {"tensors": 252, "elements": 1_000_000}
LAYOUTS = {None: "1 rank", "ddp": "2 ranks of DDP", "fsdp": "2 ranks of FSDP"}


def saves(count: int, backend: str | None = None, period: int = 1, **data: Any) -> Notes:
    keys = {"min_checkpoint_period": {"batches": period}, "checkpoint_storage": {"save_trial_best": 0}}
    return run("large:Saving", count * period + 1, data=data | {"period": period}, **keys, **on_ranks(backend))


def row_of(measure: str, notes: Notes, ours: str, floor: tuple[str, str], target: float, *peers: str) -> Row:
    """`floor` is the name of a note and the words for it. The first round, which fills buffers, does not count."""
    floors = notes[floor[0]][1:]
    ratios = {name: ratio(notes[name][1:], floors) for name in peers if name in notes}
    return Row(
        measure, f"{floor[1]}, {statistics.median(floors):.3f} s", ratio(notes[ours][1:], floors), target, ratios
    )


def rows() -> Iterator[Row]:
    found = {backend: saves(1 + ROUNDS, backend, compares=True, **STATE) for backend in LAYOUTS}
    for backend, notes in found.items():
        floor, peers = ("copy", "a copy on all cores"), ("torch_checkpointing", "DCP async_save", "torch.save")
        yield row_of(f"Training stopped for a checkpoint, {LAYOUTS[backend]}", notes, "stopped", floor, 1.1, *peers)
    notes = found[None]
    copy, torch_save = (statistics.median(notes[name]) for name in ("copy", "torch.save"))
    early = [saves(1, **STATE)["stopped"][0] for _ in range(3)]
    late = [saves(1, period=10, work=1, **STATE)["stopped"][0] for _ in range(3)]
    floor_text = f"torch.save, {torch_save:.2f} s"
    yield Row("The same for a first save after the first step", floor_text, statistics.median(early) / torch_save, 1)
    yield Row("The same for a first save after 10 s", "a copy on all cores", statistics.median(late) / copy, 1.5)
    yield row_of(
        "Until a save is durable",
        notes,
        "durable",
        ("raw write", "a raw write past the page cache"),
        1.1,
        "a raw write through it",
        "DCP",
    )
    idle = {"a step with no write": ratio(notes["idle"], notes["beside a raw write"])}
    beside = ratio(notes["busy"], notes["beside a raw write"])
    yield Row("A step while a save is written", "a step beside a raw write", beside, 1, idle)
    yield Row("Extra memory while saving", "the state", notes["saving memory"][0] - 2 / 3, 1.05)
    totals = saves(3, frozen=True, **STATE)["written"]
    later = max(after - before for before, after in itertools.pairwise(totals))
    whole = 4 * STATE["elements"] * STATE["tensors"]  # The first writes twice that, since it makes second copies.
    yield Row("Bytes written by later checkpoints, 99% of the weights frozen", "the state", later / whole, 0.05)
