"""Makes code that was written for whole gradients right on sharded ones."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial
from torch.overrides import TorchFunctionMode

from harness.checkpoint.format import shards
from trial_api._runtime import torch_internals


class WholeReductions(TorchFunctionMode):
    """Makes reductions cover all shards. Otherwise `p.grad.norm().item()` is silently the norm of one shard."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch_internals.foreach_norm and not kwargs:
            return _norms(*args)
        result = func(*args, **(kwargs or {}))
        is_new = isinstance(result, DTensor) and not any(result is argument for argument in args)
        return result.full_tensor() if is_new and not any(p.is_shard() for p in result.placements) else result


def _norms(tensors: Sequence[torch.Tensor], order: float = 2) -> list[torch.Tensor]:
    """Return the norms of the whole tensors with one collective, even where a shard is empty."""
    is_max = order == math.inf
    held = [shards.local(tensor) for tensor in tensors]
    filled = [tensor for tensor in held if tensor.numel()]
    filled_norms = iter(torch_internals.foreach_norm(filled, order) if filled else ())
    norms = [next(filled_norms) if tensor.numel() else tensor.new_zeros(()) for tensor in held]
    alike: dict[tuple[Any, ...], list[int]] = {}
    for index, tensor in enumerate(tensors):
        if isinstance(tensor, DTensor):
            terms = tuple(p if p.is_replicate() else Partial("max" if is_max else "sum") for p in tensor.placements)
            alike.setdefault((tensor.device_mesh, terms), []).append(index)
    power = 1 if is_max or order == 0 else order
    for (mesh, terms), indices in alike.items():
        local = torch.stack([norms[index] for index in indices]).double() ** power
        whole = DTensor.from_local(local, mesh, terms).full_tensor() ** (1 / power)
        for index, norm in zip(indices, whole, strict=True):
            norms[index] = norm.to(norms[index])
    return norms


class SplitMixedLists(TorchFunctionMode):
    """Splits a list of sharded and plain tensors in two, since torch's optimizers and scaler refuse a mixed one."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        takes_lists = getattr(func, "__name__", "").startswith(torch_internals.LIST_OPERATION_PREFIXES)
        first = args[0] if args and takes_lists else ()
        kinds = list(map(shards.is_sharded, first)) if isinstance(first, list | tuple) else []
        if len(set(kinds)) < 2:
            return func(*args, **(kwargs or {}))

        def call_on(kind: bool) -> Any:
            def narrowed(value: Any) -> Any:
                if not isinstance(value, list | tuple) or len(value) != len(kinds):
                    return value
                return [item for item, its_kind in zip(value, kinds, strict=True) if its_kind == kind]

            return func(*map(narrowed, args), **{key: narrowed(value) for key, value in (kwargs or {}).items()})

        results = {kind: call_on(kind) for kind in (True, False)}
        if results[True] is None:
            return None
        iterators = {kind: iter(result) for kind, result in results.items()}
        return [next(iterators[kind]) for kind in kinds]
