"""A copy of the state at one moment, to learn later which parts have changed since."""

from collections.abc import Mapping
from typing import Any

import torch
import xxhash

from harness.checkpoint.format import shards
from harness.checkpoint.format.encoding import Decoder, Encoder, Json
from harness.checkpoint.format.lazy_tensor import Loader, References
from harness.checkpoint.format.tensor_file import raw_bytes
from harness.ranks import Ranks
from harness.system.memory import has_room_for

_SMALL_BYTES = 1 << 16


class StateSnapshot:
    def __init__(self, state: Mapping[str, Any], references: References, ranks: Ranks, is_light: bool = False) -> None:
        """A light snapshot copies only the small tensors. It notices a change to a large one, but cannot undo that."""
        self._references = references
        self._ranks = ranks
        encoder = Encoder(references)
        self._trees = {name: encoder.encode(value, name) for name, value in state.items()}
        self._live = encoder.tensors
        held = {name: shards.local(tensor) for name, tensor in self._live.items()}
        self._digests = {name: _digest(tensor) for name, tensor in held.items()}
        # Short of memory, only the small tensors are copied. Closing a trial rarely changes the others.
        everything = not is_light and has_room_for(sum(tensor.nbytes for tensor in held.values()) * ranks.local_size)
        self._copies = {n: t.to("cpu", copy=True) for n, t in held.items() if everything or t.nbytes < _SMALL_BYTES}

    def changed_parts(self, state: Mapping[str, Any]) -> tuple[dict[str, Any], set[str]]:
        """Return the old state of each part that differs on any rank, and the names of those whose old state is lost.

        The old state shares the unchanged tensors. All ranks call this.
        """
        encoder = Encoder(self._references)
        trees = {name: encoder.encode(value, name) for name, value in state.items()}
        live = encoder.tensors.items()
        same = {n: t for n, t in live if self._digests.get(n) == _digest(shards.local(t))}
        differing = {name: _tensor_names(tree) - same.keys() for name, tree in self._trees.items()}
        changed = {name for name, tree in self._trees.items() if differing[name] or tree != trees.get(name)}
        lost = {name for name, tensors in differing.items() if not tensors <= self._copies.keys()}
        everywhere = self._ranks.allgather((changed, lost))
        changed, lost = (set().union(*names) for names in zip(*everywhere, strict=True))
        loader = Loader(torch.device("cpu"), self._references, trust_pickle=True)
        earlier = {
            name: loader.load(Decoder(same | {key: self._old(key) for key in differing[name]}).decode(tree))
            for name, tree in self._trees.items()
            if name in changed - lost
        }
        return earlier, lost

    def _old(self, name: str) -> torch.Tensor:
        return shards.with_local_part(self._live[name], self._copies[name].to(self._live[name].device))


def _digest(tensor: torch.Tensor) -> object:
    """Hash every byte, since a write through `.data` escapes torch's count of writes, and may escape a sample."""
    return tensor.dtype, tensor.shape, xxhash.xxh3_64_intdigest(raw_bytes(tensor))


def _tensor_names(node: Json) -> set[str]:
    if isinstance(node, dict):
        if node.get("$") == "tensor":
            return {node["name"]}
        if "$" in node and "tensor" in node:
            return {node["tensor"]}
        node = list(node.values())
    return {name for item in node for name in _tensor_names(item)} if isinstance(node, list) else set()
