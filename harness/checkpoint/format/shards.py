"""Tensors of which each rank holds a shard: torch's DTensors, as FSDP makes them."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from trial_api._runtime import torch_internals


def is_sharded(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and until it is there are none
    return module is not None and isinstance(value, module.DTensor)


def address_of(tensor: torch.Tensor) -> int | None:
    """None for a sharded tensor, and for one on a device that hides its memory."""
    if is_sharded(tensor) or torch.nn.parameter.is_lazy(tensor) or tensor.layout is not torch.strided:
        return None
    return tensor.data_ptr() if tensor.data_ptr() or not tensor.numel() else None


def local_part(tensor: Any) -> tuple[torch.Tensor, list[int]]:
    """What this rank holds of any tensor, in the same memory, and the index of its first element."""
    if not is_sharded(tensor):
        return tensor, [0] * tensor.ndim
    (chunk,) = torch_internals.list_shard_chunks(tensor)()
    return tensor.detach().to_local(), list(chunk.offsets)


def is_first_replica(tensor: Any) -> bool:
    """Of the ranks that hold the same shard, this is true on one."""
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
    return not any(index for placement, index in places if placement.is_replicate())


def summed_up(tensor: Any) -> Any:
    """A reduction leaves each rank with a term of the result, which this collective puts together."""
    from torch.distributed.tensor import Replicate

    if not any(placement.is_partial() for placement in tensor.placements):
        return tensor
    return tensor.redistribute(placements=[Replicate() if p.is_partial() else p for p in tensor.placements])


def whole(value: Any) -> Any:
    """A collective, for a sharded tensor. Anything else is returned as it is."""
    return value.full_tensor() if is_sharded(value) else value


def empty_like(model: Any, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Sharded as `model` is, along the dimensions that the two have in common."""
    from torch.distributed.tensor import Replicate, empty

    def suits(placement: Any) -> bool:
        dim = getattr(placement, "dim", None)
        return dim is not None and len(shape) == model.ndim and shape[dim] == model.shape[dim]

    placements = [placement if suits(placement) else Replicate() for placement in model.placements]
    return empty(tuple(shape), dtype=dtype, device_mesh=model.device_mesh, placements=placements)


def sharded_like(model: Any, values: torch.Tensor) -> torch.Tensor:
    """`values`, which every rank has whole, sharded as `model` is."""
    result = empty_like(model, values.shape, values.dtype)
    local, corner = local_part(result)
    local.copy_(values[tuple(slice(start, start + size) for start, size in zip(corner, local.shape, strict=True))])
    return result


def with_local_part(model: Any, local: torch.Tensor) -> torch.Tensor:
    """`model` with other values on this rank."""
    if not is_sharded(model):
        return local
    made: torch.Tensor = type(model).from_local(
        local, model.device_mesh, model.placements, shape=model.shape, stride=model.stride()
    )
    return made
