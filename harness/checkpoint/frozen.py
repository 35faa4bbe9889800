"""A copy of the state at one moment, to learn later which parts have changed since."""

from collections.abc import Mapping
from typing import Any

import torch
import xxhash

from harness.checkpoint.deferred import Loader, References
from harness.checkpoint.encoding import Decoder, Encoder, Json
from harness.checkpoint.memory import has_room_for
from harness.checkpoint.tensor_file import raw_bytes


class FrozenState:
    def __init__(self, state: Mapping[str, Any], references: References) -> None:
        self._references = references
        encoder = Encoder(references)
        self._trees = {name: encoder.encode(value, name) for name, value in state.items()}
        live = encoder.tensors
        self._digests = {name: _digest(tensor) for name, tensor in live.items()}
        self._devices = {name: tensor.device for name, tensor in live.items()}
        # Short of memory, only the small tensors are copied. Closing a trial rarely changes the others.
        everything = has_room_for(sum(tensor.nbytes for tensor in live.values()))
        self._copies = {name: t.to("cpu", copy=True) for name, t in live.items() if everything or t.nbytes < 1 << 16}

    def changed_parts(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """The old state of each part that differs from `state`, sharing the tensors that are unchanged."""
        encoder = Encoder(self._references)
        trees = {name: encoder.encode(value, name) for name, value in state.items()}
        same = {name: t for name, t in encoder.tensors.items() if self._digests.get(name) == _digest(t)}
        loader = Loader(torch.device("cpu"), self._references, trust_pickle=True)
        changed = {}
        for name, tree in self._trees.items():
            differing = _tensor_names(tree) - same.keys()
            if (differing or tree != trees.get(name)) and differing <= self._copies.keys():
                old = {key: self._copies[key].to(self._devices[key]) for key in differing}
                changed[name] = loader.load(Decoder(same | old).decode(tree))
        return changed


def _digest(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, xxhash.xxh3_64_intdigest(raw_bytes(tensor))


def _tensor_names(node: Json) -> set[str]:
    if isinstance(node, dict):
        if node.get("$") == "tensor":
            return {node["name"]}
        if "$" in node and "tensor" in node:
            return {node["tensor"]}
        node = list(node.values())
    return {name for item in node for name in _tensor_names(item)} if isinstance(node, list) else set()
