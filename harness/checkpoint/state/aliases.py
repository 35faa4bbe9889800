"""Separates tensors that share memory when a trial is built, but had different values when it was saved."""

import collections
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from harness.checkpoint.format import shards
from harness.checkpoint.format.lazy_tensor import AnyTensor, loaded
from harness.checkpoint.format.tensor_file import raw_bytes
from harness.checkpoint.state.names import bare_name
from trial_api._runtime import torch_internals


class ModuleTensors(NamedTuple):
    module: Module
    saved: Mapping[str, Any]  # some of its tensors, by name


class _Slot(NamedTuple):
    root: Module
    prefix: str
    layer: Module
    key: str
    tensor: torch.Tensor


def memory_of(tensor: Any) -> tuple[object, ...] | None:
    tensor = shards.local(tensor)
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    address = shards.address_of(tensor) if is_plain else None
    return None if address is None else (address, tensor.shape, tensor.stride())


def are_same(one: AnyTensor, other: AnyTensor) -> bool:
    return one is other or raw_bytes(loaded(one)) == raw_bytes(loaded(other))


def separate_aliases(modules: Iterable[ModuleTensors]) -> list[str]:
    """Give its own memory to each aliased tensor that was saved with other values, and return their names."""
    saved: dict[Module, dict[str, Any]] = collections.defaultdict(dict)
    for module, tensors in modules:
        saved[module].update(tensors)
    sharers = collections.defaultdict(list)
    for slot in _slots(saved):
        sharers[memory_of(slot.tensor)].append(slot)
    separated = []
    for memory, slots in sharers.items():
        if memory is None or len(slots) == 1:
            continue
        first: tuple[_Slot, AnyTensor] | None = None
        for slot in slots:
            name = f"{slot.prefix}.{slot.key}".lstrip(".")
            value = saved[slot.root].get(bare_name(slot.root, name), saved[slot.root].get(name))
            if isinstance(value, AnyTensor):
                first = first or (slot, value)
                if _can_be_separated(slot, first[0]) and not are_same(value, first[1]):
                    _separate(slot)
                    separated.append(name)
    return separated


def _slots(roots: Iterable[Module]) -> Iterator[_Slot]:
    seen: set[Module] = set()
    for root in roots:
        for prefix, layer in root.named_modules(memo=seen):
            parameters, buffers = torch_internals.own_parameters(layer), torch_internals.own_buffers(layer)
            for key, tensor in (*parameters.items(), *buffers.items()):
                if tensor is not None and not shards.is_sharded(tensor):
                    yield _Slot(root, prefix, layer, key, tensor)


def _can_be_separated(slot: _Slot, first: _Slot) -> bool:
    """Return False for one parameter under two names: that is a tie, and the optimizer knows it as one."""
    return slot.key in torch_internals.own_buffers(slot.layer) or slot.tensor is not first.tensor


def _separate(slot: _Slot) -> None:
    if slot.key in torch_internals.own_buffers(slot.layer):
        torch_internals.own_buffers(slot.layer)[slot.key] = slot.tensor.clone()
    else:
        slot.tensor.data = slot.tensor.data.clone()
