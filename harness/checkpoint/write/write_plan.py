"""Which rank writes which tensor, so that each is written once and the ranks write alike."""

import heapq
import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import xxhash

from harness.checkpoint.format import shards
from harness.checkpoint.format.encoding import Json, without_rank
from harness.checkpoint.format.tensor_file import raw_bytes, spot_digest
from harness.ranks import Ranks, combined

_Item = TypeVar("_Item", bound=Hashable)
_WORTH_COMPARING_BYTES = 1 << 16


@dataclass(frozen=True)
class Placement:
    device: str
    sharding: str | None

    @classmethod
    def of(cls, tensor: Any) -> "Placement":
        return cls(tensor.device.type, str(tensor.placements) if shards.is_sharded(tensor) else None)


@dataclass(frozen=True)
class EncodedState:
    """One rank's view of the state, as JSON trees and the tensors that they name."""

    shared: dict[str, Json]
    own: dict[str, Json]
    scattered: dict[str, Json]  # this rank's entries of the parts whose `state` is spread over the ranks
    tensors: dict[str, torch.Tensor]  # still the live ones
    pickled: list[str]
    replicated: list[str] = field(default_factory=list)  # the tensors that every rank is taken to have
    placements: dict[str, Placement] = field(default_factory=dict)  # of those that are copies on the host
    # This gives the fingerprint of the next batch. It is called once the tensors are written.
    next_data: Callable[[], str | None] = lambda: None


def balance_by_size(sizes: Mapping[_Item, int], loads: Sequence[int]) -> dict[_Item, int]:
    """Assign each item a rank: the largest item first, to the rank that has the least load so far."""
    heap = sorted((load, rank) for rank, load in enumerate(loads))
    ranks = {}
    for item in sorted(sizes, key=sizes.__getitem__, reverse=True):
        load, ranks[item] = heap[0]
        heapq.heapreplace(heap, (load + sizes[item], ranks[item]))
    return ranks


def own_share(
    state: EncodedState, ranks: Ranks, writers: Sequence[int], thorough: bool
) -> tuple[dict[str, torch.Tensor], list[str]]:
    """Return the tensors for this rank's file, and the names of shared state that is not alike on all ranks.

    This is a collective. Where ranks differ, rank 0's is saved. Only samples are compared, unless `thorough`.
    """
    if ranks.size == 1:
        return state.tensors, []
    replicated = {name: state.tensors[name] for name in state.replicated}
    share = {
        name: tensor
        for name, tensor in state.tensors.items()
        if name not in replicated and (not shards.is_sharded(tensor) or shards.is_first_replica(tensor))
    }
    digests = {name: _digest(tensor) if thorough else spot_digest(tensor) for name, tensor in replicated.items()}
    digests |= {name: xxhash.xxh3_64_hexdigest(json.dumps(tree).encode()) for name, tree in state.shared.items()}
    chiefs_digests = ranks.broadcast(digests)
    load = sum(shards.local(tensor).nbytes for tensor in share.values())
    unlike_the_chiefs = [name for name, digest in chiefs_digests.items() if digests.get(name) != digest]

    def plan(answers: list[tuple[int, list[str]]]) -> tuple[dict[str, int], list[str]]:
        differing = dict.fromkeys(name for _, names in answers for name in names)
        turns = balance_by_size({n: t.nbytes for n, t in replicated.items()}, [answers[rank][0] for rank in writers])
        return {name: 0 if name in differing else writers[turn] for name, turn in turns.items()}, list(differing)

    writer_by_name, differing = combined(ranks, (load, unlike_the_chiefs), plan)
    return share | {name: replicated[name] for name, rank in writer_by_name.items() if rank == ranks.rank}, differing


def find_duplicates(
    tensors: Mapping[str, torch.Tensor], layouts: Mapping[str, Hashable], ranks: Ranks
) -> dict[str, str]:
    """Map each of this rank's own tensors that other ranks have too to the one name that it is written under.

    An average of the weights is such a tensor: a part of each rank's own, and the same on all. This is a collective.
    """
    if ranks.size == 1:
        return {}
    large = {
        (without_rank(name), layouts[name], _digest(tensor)): name
        for name, tensor in tensors.items()
        if name != without_rank(name) and tensor.nbytes >= _WORTH_COMPARING_BYTES
    }

    def choose_writers(everywhere: list[dict[_Item, str]]) -> dict[_Item, str]:
        holders: dict[_Item, list[str]] = {}
        for names in everywhere:
            for content, name in names.items():
                holders.setdefault(content, []).append(name)
        repeated = [(content, names) for content, names in holders.items() if len(names) > 1]
        return {content: names[turn % len(names)] for turn, (content, names) in enumerate(repeated)}

    written = combined(ranks, large, choose_writers)
    return {name: written[content] for content, name in large.items() if content in written}


def _digest(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}{xxhash.xxh3_128_hexdigest(raw_bytes(tensor))}"
