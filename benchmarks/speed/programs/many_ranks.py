"""A sharded save and its resume on any number of ranks, each of which is a thread of this process.

The writer and the reader are the real ones. The collectives pickle as torch's do, and a stand-in plays the DTensor.
"""

import contextlib
import dataclasses
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from harness.checkpoint.format import shards
from harness.checkpoint.format.manifest import Description, Progress, RuntimeInfo, TrialInfo
from harness.checkpoint.restore.opening import open_checkpoint
from harness.checkpoint.state.objects import ObjectState
from harness.checkpoint.state.state_map import StateMap
from harness.checkpoint.stores.local import Storage
from harness.checkpoint.write.write_plan import own_share
from harness.checkpoint.write.writer import CheckpointWriter, SaveGroup
from harness.ranks import RankInfo, Ranks, first_of

UUID = "00000000-0000-4000-8000-000000000000"
COLUMNS = 8
_turn = threading.Lock()  # One rank runs at a time, or a thousand would spend their time asking for the GIL.


class ThreadRanks(Ranks):
    def __init__(self, place: RankInfo, barrier: threading.Barrier, sent: list[bytes]) -> None:
        super().__init__(place)
        self._barrier, self._sent = barrier, sent

    def _exchange(self, stuff: object, senders: range) -> list[Any]:
        self._sent[self.rank] = pickle.dumps(stuff)
        self._wait()
        received = [pickle.loads(self._sent[sender]) for sender in senders]
        self._wait()
        return received

    def _wait(self) -> None:
        _turn.release()
        try:
            self._barrier.wait()
        finally:
            _turn.acquire()

    def gather(self, stuff: Any, to: int = 0) -> list[Any] | None:
        return self._exchange(stuff, range(self.size if self.rank == to else 0)) or None

    def allgather(self, stuff: Any) -> list[Any]:
        return self._exchange(stuff, range(self.size))

    def broadcast(self, stuff: Any) -> Any:
        return self._exchange(None if self.rank else stuff, range(1))[0]


def on_each_rank(size: int, work: Callable[[Ranks], object]) -> list[float]:
    """Return the processor time that the work took on each rank."""
    barrier, sent = threading.Barrier(size), [b""] * size

    def run(rank: int) -> float:
        began = time.thread_time()
        try:
            with _turn:
                work(ThreadRanks(RankInfo(rank, size), barrier, sent))
        except BaseException:
            barrier.abort()  # The others would wait for this rank for ever.
            raise
        return time.thread_time() - began

    with _standing_in_for_dtensor(), ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


@contextlib.contextmanager
def _standing_in_for_dtensor() -> Iterator[None]:
    with mock.patch.multiple(
        shards,
        is_sharded=lambda value: hasattr(value, "shard"),
        local=lambda tensor: getattr(tensor, "shard", tensor),
        corner_of=lambda tensor: getattr(tensor, "corner", [0] * tensor.ndim),
        is_first_replica=lambda _: True,
        summed_up=lambda tensor: tensor,
    ):
        yield


def _sharded(ranks: Ranks, rows: int, first_value: int | None) -> Any:
    """Return this rank's rows of a tensor whose elements count up from `first_value`, or else are not set."""
    whole: Any = torch.empty(rows, COLUMNS, device="meta")
    start, stop = (rows * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1))
    values = torch.arange(start * COLUMNS, stop * COLUMNS, dtype=torch.float32).view(-1, COLUMNS)
    whole.shard = torch.empty_like(values) if first_value is None else values + first_value
    whole.corner, whole.placements = [start, 0], "(Shard(dim=0),)"
    return whole


def save(ranks: Ranks, folder: Path, tensors: int, rows: int) -> None:
    state = {
        "weights": {str(n): _sharded(ranks, rows, n) for n in range(tensors)},
        "rng": torch.full([5000], ranks.rank),
    }
    encoded = StateMap({"rng": ObjectState(None, per_rank=True)}, {}).encode(state, ranks.rank)
    share = own_share(encoded, ranks, range(ranks.size), thorough=False)[0]
    description = Description(
        uuid=UUID,
        created_at="",
        progress=Progress(batches=1, epochs=0),
        hyperparameters={},
        trial=TrialInfo(experiment_id=1, trial_id=1, attempt=1, seed=0, code_folder="", config={}),
        runtime=RuntimeInfo(backend="fsdp", ranks=ranks.size, device="cpu", threads=1, torch="", harness=""),
    )
    writer = CheckpointWriter(Storage(folder), Path(__file__), SaveGroup(ranks))
    writer.write(description, dataclasses.replace(encoded, tensors=share))


def resume(ranks: Ranks, folder: Path, rows: int) -> None:
    """Read this rank's shards and its own state, check their values, and verify the rest of its share."""
    saved = open_checkpoint(folder / UUID, ranks=ranks)
    first_of(ranks, None)
    for name, tensor in saved.parts["weights"].items():
        read: Any = tensor.read_into(_sharded(ranks, rows, None))
        assert read.shard.equal(_sharded(ranks, rows, int(name)).shard)
    if ranks.rank < len(saved.own_parts):
        assert saved.own_parts[ranks.rank]()["rng"].read()[0] == ranks.rank
    saved.verify()
