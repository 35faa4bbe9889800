"""One rank's connections to the others."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import HashStore, Store  # type: ignore[attr-defined]

from harness.checkpoint.stores.file_access import DIRECT, FileAccess
from harness.ranks import RankInfo, Ranks
from harness.training.distributed.network import interface_variables
from harness.training.distributed.storage_relay import RelayedAccess

_Value = TypeVar("_Value")
# A rank may wait for another as long as that one makes progress. The supervisor detects hangs.
_FOR_EVER = timedelta(days=365)


class GroupRanks(Ranks):
    """Collectives over one of torch's process groups."""

    def __init__(self, group: Any, place: RankInfo) -> None:
        super().__init__(place)
        self.group = group

    def gather(self, stuff: _Value, to: int = 0) -> list[_Value] | None:
        gathered: list[Any] | None = [None] * self.size if self.rank == to else None
        dist.gather_object(stuff, gathered, to, self.group)
        return gathered

    def allgather(self, stuff: _Value) -> list[_Value]:
        gathered: list[Any] = [None] * self.size
        dist.all_gather_object(gathered, stuff, self.group)
        return gathered

    def broadcast(self, stuff: _Value) -> _Value:
        box = [stuff]
        dist.broadcast_object_list(box, 0, self.group)
        return stuff if self.rank == 0 else box[0]


@dataclass(frozen=True)
class ProcessGroups:
    """Collectives on one group must come in the same order on every rank, so each kind of caller has its own."""

    trial: Ranks = field(default_factory=Ranks)  # `context.distributed`, on torch's default group
    runtime: Ranks = field(default_factory=Ranks)
    writers: Ranks = field(default_factory=Ranks)
    files: FileAccess = DIRECT
    store: Store | None = None

    def all_arrive(self, place: str, seconds: float) -> bool:
        """Return whether every rank calls this with the same `place` in time. No rank waits longer, and all agree."""
        if self.store is None:
            return True
        verdict, deadline = f"{place}/verdict", time.monotonic() + seconds
        everyone = self.store.add(place, 1) == self.runtime.size
        while not everyone and not self.store.check([verdict]) and time.monotonic() < deadline:
            time.sleep(0.01)
        return bool(self.store.compare_set(verdict, "", str(everyone)) == b"True")


def join(store: Store, place: RankInfo, device: torch.device, saving_rank: int | None) -> ProcessGroups:
    """Create the process groups, as a collective. Start torch's default group too, unless a script has."""
    os.environ.update(place.as_environment())
    store.set_timeout(_FOR_EVER)
    _start_default_group(store, place, device)
    return beside_the_default_group(place, saving_rank, store)


def beside_the_default_group(place: RankInfo, saving_rank: int | None, store: Store | None = None) -> ProcessGroups:
    """Create the runtime's own groups, as a collective."""
    runtime, writers = (GroupRanks(_new_group(), place) for _ in range(2))
    files = DIRECT if saving_rank is None else RelayedAccess(_new_group(), saving_rank)
    return ProcessGroups(GroupRanks(dist.group.WORLD, place), runtime, writers, files, store)


def start_group_of_one(device: torch.device) -> None:
    """Start a process group of one rank. Without one, torch refuses to shard a trial's model or optimizer."""
    _start_default_group(HashStore(), RankInfo(), device)


def _start_default_group(store: Store, place: RankInfo, device: torch.device) -> None:
    if dist.is_initialized():
        return
    os.environ.update(interface_variables(place))
    libraries = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    with _silence_stdout():
        dist.init_process_group(libraries, store=store, rank=place.rank, world_size=place.size, timeout=_FOR_EVER)


def _new_group() -> Any:
    with _silence_stdout():
        return dist.new_group(backend="gloo", timeout=_FOR_EVER)


@contextlib.contextmanager
def _silence_stdout() -> Iterator[None]:
    """Discard the process's stdout, where gloo in torch 2.9 prints a line for each rank of each group."""
    sys.stdout.flush()
    saved_stdout, devnull = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    os.dup2(devnull, 1)
    try:
        yield
    finally:
        os.dup2(saved_stdout, 1)
        os.close(saved_stdout)
        os.close(devnull)
