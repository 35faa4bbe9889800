"""Moves tensors between the host and an XLA mesh through torch_xla's planners, so no device ever holds one whole."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch_xla
import torch_xla.distributed.spmd as xs
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch_xla.experimental.distributed_checkpoint import SPMDLoadPlanner, SPMDSavePlanner

from harness.checkpoint.format.lazy_tensor import Piece, StoredTensor

_KEY = "tensor"
# `{devices=[2,1,2]0,2,1,3 last_tile_dim_replicate}`, where the list may be shortened to `<=[2,2]T(1,0)`.
_TILED = re.compile(
    r"\{devices=\[(?P<tiles>[\d,]+)\](?:<=\[(?P<iota>[\d,]+)\](?:T\((?P<order>[\d,]+)\))?|(?P<ids>[\d,]+))"
)


def sharding_of(tensor: torch.Tensor) -> str:
    """Return the sharding in XLA's notation. It is empty until the tensor is marked or computed."""
    return str(torch_xla._XLAC._get_xla_sharding_spec(tensor))


def fetch(tensor: torch.Tensor) -> torch.Tensor:
    planner = SPMDSavePlanner()
    planner.set_up_planner({_KEY: tensor}, is_coordinator=True)
    whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    boxes = {item.tensor_data.chunk.offsets: item for item in planner.create_local_plan().items}  # replicas coincide
    for item in boxes.values():
        chunk = item.tensor_data.chunk
        if chunk.sizes.numel():
            whole[_box(chunk.offsets, chunk.sizes)] = planner.resolve_data(item).cpu()
    return whole


def send(values: torch.Tensor, sharding: str) -> torch.Tensor:
    is_replicated = device_grid(sharding) is None
    target = (values if is_replicated else torch.empty_like(values)).to(torch_xla.device())
    torch_xla._XLAC._xla_mark_sharding(target, _parse_sharding(sharding))
    if is_replicated:
        return target
    chunk = ChunkStorageMetadata(torch.Size([0] * values.ndim), values.shape)
    stored = TensorStorageMetadata(TensorProperties(values.dtype), values.shape, [chunk])
    planner = SPMDLoadPlanner()
    planner.set_up_planner({_KEY: target}, Metadata({_KEY: stored}), is_coordinator=True)
    for item in planner.create_local_plan().items:
        if item.lengths.numel():
            shard = planner.resolve_tensor(item)
            planner.commit_tensor(item, shard.copy_(values[_box(item.storage_offsets, item.lengths)]))
    return target


def _box(offsets: torch.Size, sizes: torch.Size) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))


def device_grid(sharding: str) -> "np.ndarray[Any, Any] | None":
    """Return the device of each tile, or None if there are no tiles. torch_xla has no parser for its shardings."""
    if (found := _TILED.match(sharding)) is None:
        return None
    numbers = {name: [int(each) for each in text.split(",")] for name, text in found.groupdict().items() if text}
    if "ids" in numbers:
        return np.reshape(numbers["ids"], numbers["tiles"])
    devices = np.arange(np.prod(numbers["iota"])).reshape(numbers["iota"])
    return devices.transpose(numbers.get("order", range(devices.ndim))).reshape(numbers["tiles"])


def _parse_sharding(sharding: str) -> Any:
    build = torch_xla._XLAC.OpSharding
    if (devices := device_grid(sharding)) is None:
        return build([], [], [], xs.ShardingType.REPLICATED)
    if "last_tile_dim_replicate" not in sharding:
        return build(devices.tolist(), [], [], xs.ShardingType.TILED)
    groups = devices.reshape(-1, devices.shape[-1])
    places = np.arange(len(groups)).reshape(devices.shape[:-1])
    return build(devices.tolist(), places.tolist(), groups.tolist(), xs.ShardingType.PARTIAL)


def as_stored(leaf: Any) -> StoredTensor | None:
    """Return a leaf that still needs a sharding as a `StoredTensor`, even if a hook has loaded or made it."""
    if not isinstance(leaf, torch.Tensor):
        return leaf if type(leaf) is StoredTensor else None
    is_on_cpu = leaf.device.type == "cpu"
    if leaf.layout is not torch.strided or (not is_on_cpu and sharding_of(leaf)):
        return None
    return StoredTensor(leaf.dtype, tuple(leaf.shape), [Piece([0] * leaf.ndim, leaf.shape, leaf.cpu)], is_on_cpu)


@dataclass(eq=False)
class MeshTensor(StoredTensor):
    """A saved tensor that arrives sharded: as it was saved if that was on this mesh, or else as its parameter is."""

    prefers_live_sharding: bool = False

    def read_onto(self, device: torch.device) -> torch.Tensor:
        return send(self.read(), self.sharding) if self.sharding else super().read_onto(device)

    def read_like(self, live: Any) -> torch.Tensor:
        fits = isinstance(live, torch.Tensor) and live.device.type == "xla" and self.ndim and live.shape == self.shape
        own = sharding_of(live) if fits else None
        sharding = (own or self.sharding) if self.prefers_live_sharding else (self.sharding or own)
        return send(self.read(), sharding) if sharding else self.read()
