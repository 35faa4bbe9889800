"""Checkpoints of 1.2 GB in 300 tensors."""

import itertools
import statistics
from collections.abc import Iterator
from typing import Any

from table import Row, ratio, run

ROUNDS, PERIOD = 5, 4
STATE = {"tensors": 300, "elements": 1_000_000}


def saves(count: int, **data: Any) -> dict[str, list[Any]]:
    storage = {"save_trial_best": 0}
    return run(
        "Large", count * PERIOD + 1, data=data, min_checkpoint_period={"batches": PERIOD}, checkpoint_storage=storage
    )


def resumes(count: int, **data: Any) -> dict[str, list[Any]]:
    data |= {"pause_at": list(range(count))}
    return run("Large", count + 1, data=data, min_checkpoint_period={"batches": 1000})


def _against(notes: dict[str, list[Any]], floor: str, ours: str, *peers: str) -> tuple[str, float, dict[str, float]]:
    seconds = f"{statistics.median(notes[floor]):.2f} s"
    return seconds, ratio(notes[ours], notes[floor]), {name: ratio(notes[name], notes[floor]) for name in peers}


def rows() -> Iterator[Row]:
    notes = saves(ROUNDS, compares=True, work=0.75, **STATE)
    seconds, ours, peers = _against(notes, "copy", "stopped", "torch.save", "DCP async_save")
    yield Row("Training stopped per checkpoint", f"copy into reused buffers, {seconds}", ours, 1.2, peers)
    copy = statistics.median(notes["copy"])
    first = {"DCP async_save": notes["DCP async_save"][0] / copy}
    yield Row("The same for the first", "the same", notes["stopped"][0] / copy, 1.2, first)
    seconds, ours, peers = _against(notes, "raw write", "durable", "DCP", "torch.save with fsync")
    yield Row("Until it is durable", f"raw write and fsync, {seconds}", ours, 1.1, peers)
    raw = {"a raw write on a thread": ratio(notes["idle"], notes["beside a raw write"])}
    yield Row("Time per step while it is written", "with no save", ratio(notes["idle"], notes["busy"]), 1.1, raw)
    yield Row("Extra memory while saving", "the state", notes["saving memory"][0] - 2 / 3, 1.05)

    notes = resumes(ROUNDS, compares=True, **STATE)
    loaders = "torch.load", "DCP", "torch.load(mmap=True), unverified,"
    seconds, ours, peers = _against(notes, "read", "restore", *loaders)
    yield Row("Restore, verified", f"read in place and hash, {seconds}", ours, 1.2, peers)
    allowed = 4 * STATE["elements"] * (1 + STATE["tensors"] / 10)
    yield Row(
        "Extra memory while restoring", "the largest tensor plus 10%", max(notes["restoring memory"]) / allowed, 1
    )

    totals = saves(3, frozen=True, **STATE)["written"]
    later = max(after - before for before, after in itertools.pairwise(totals))
    whole = 4 * STATE["elements"] * STATE["tensors"]  # the first writes twice that, since it makes second copies
    yield Row("Bytes written by later checkpoints, 99% of the weights frozen", "the state", later / whole, 0.05)
