"""Tensors of which each rank holds a shard: torch's DTensors, as FSDP makes them."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from trial_api._runtime import torch_internals


def is_sharded(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # it is slow to import, and no DTensor exists before it is
    return module is not None and isinstance(value, module.DTensor)


def address_of(tensor: torch.Tensor) -> int | None:
    """Return the tensor's address, or None if it is sharded or its device hides its memory."""
    if is_sharded(tensor) or torch.nn.parameter.is_lazy(tensor) or tensor.layout is not torch.strided:
        return None
    return tensor.data_ptr() if tensor.data_ptr() or not tensor.numel() else None


def local_part(tensor: Any) -> tuple[torch.Tensor, list[int]]:
    """Return a view of what this rank holds of any tensor, and the index of its first element."""
    if not is_sharded(tensor):
        return tensor, [0] * tensor.ndim
    (chunk,) = torch_internals.list_shard_chunks(tensor)()
    return tensor.detach().to_local(), list(chunk.offsets)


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
    local, offsets = local_part(result)
    local.copy_(values[tuple(slice(start, start + size) for start, size in zip(offsets, local.shape, strict=True))])
    return result


def with_local_part(template: Any, local: torch.Tensor) -> torch.Tensor:
    """Return a tensor like `template` that holds `local` on this rank."""
    if not is_sharded(template):
        return local
    made: torch.Tensor = type(template).from_local(
        local, template.device_mesh, template.placements, shape=template.shape, stride=template.stride()
    )
    return made
