"""Tensors of which each rank holds a shard: torch's DTensors, as FSDP makes them."""

import sys
from collections.abc import Sequence
from typing import Any, cast

import torch

from trial_api._runtime import torch_internals

_corners: dict[object, Sequence[int]] = {}


def is_sharded(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # it is slow to import, and no DTensor exists before it is
    return module is not None and isinstance(value, module.DTensor)


def address_of(tensor: torch.Tensor) -> int | None:
    """Return the tensor's address, or None if it is sharded or its device hides its memory."""
    if is_sharded(tensor) or torch.nn.parameter.is_lazy(tensor) or tensor.layout is not torch.strided:
        return None
    return tensor.data_ptr() if tensor.data_ptr() or not tensor.numel() else None


def local(tensor: Any) -> torch.Tensor:
    """Return what this rank holds of any tensor. A shard shares its memory, and has no gradient."""
    if not is_sharded(tensor):
        return cast("torch.Tensor", tensor)
    with torch.no_grad():
        return cast("torch.Tensor", tensor.to_local().detach())


def corner_of(tensor: Any) -> list[int]:
    """Return the index of the first element that this rank holds of any tensor."""
    if not is_sharded(tensor):
        return [0] * tensor.ndim
    # torch works it out by listing every index along a sharded dimension.
    if (layout := (tensor.shape, tensor.placements, tensor.device_mesh)) not in _corners:
        (chunk,) = torch_internals.list_shard_chunks(tensor)()
        _corners[layout] = chunk.offsets
    return list(_corners[layout])


def is_first_replica(tensor: Any) -> bool:
    """Return True on exactly one of the ranks that hold the same shard."""
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
    return not any(index for placement, index in places if placement.is_replicate())


def summed_up(tensor: Any) -> Any:
    """Sum, as a collective, the partial results that a reduction has left on the ranks."""
    from torch.distributed.tensor import Replicate

    if not any(placement.is_partial() for placement in tensor.placements):
        return tensor
    return tensor.redistribute(placements=[Replicate() if p.is_partial() else p for p in tensor.placements])


def whole(value: Any) -> Any:
    """Gather a sharded tensor, as a collective. Return anything else as it is."""
    return value.full_tensor() if is_sharded(value) else value


def empty_like(template: Any, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Return an empty tensor that is sharded as `template` is, along the dimensions that the two have in common."""
    from torch.distributed.tensor import Replicate, empty

    def suits(placement: Any) -> bool:
        dim = getattr(placement, "dim", None)
        return dim is not None and len(shape) == template.ndim and shape[dim] == template.shape[dim]

    placements = [placement if suits(placement) else Replicate() for placement in template.placements]
    return empty(tuple(shape), dtype=dtype, device_mesh=template.device_mesh, placements=placements)


def sharded_like(template: Any, values: torch.Tensor) -> torch.Tensor:
    """Return `values`, which every rank has whole, sharded as `template` is."""
    result = empty_like(template, values.shape, values.dtype)
    shard, corner = local(result), corner_of(result)
    shard.copy_(values[tuple(slice(start, start + size) for start, size in zip(corner, shard.shape, strict=True))])
    return result


def with_local_part(template: Any, shard: torch.Tensor) -> torch.Tensor:
    """Return a tensor like `template` that holds `shard` on this rank."""
    if not is_sharded(template):
        return shard
    made: torch.Tensor = type(template).from_local(
        shard, template.device_mesh, template.placements, shape=template.shape, stride=template.stride()
    )
    return made
