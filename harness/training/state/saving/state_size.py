"""Finds the tensors that make up most of a state map, without calling any `state_dict` of the user's.

It knows the models and optimizers from the map's references. Leaving one out there only makes saves slower.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from harness.checkpoint.format import shards
from harness.checkpoint.state.names import by_bare_name
from harness.checkpoint.state.objects import ObjectState
from harness.checkpoint.state.state_map import StateMap
from harness.ranks import Ranks
from trial_api._runtime import parameters_of, with_inner_optimizers


def _references(state: StateMap, kind: str) -> dict[str, Any]:
    return {name: thing for name, thing in state.references.items() if name.startswith(f"{kind}/")}


def optimizers(state: StateMap) -> list[torch.optim.Optimizer]:
    return list(_references(state, "optimizers").values())


def _local_parts(tensors: Iterable[object]) -> Iterator[torch.Tensor]:
    """Yield this rank's part of each tensor that can be read at no cost."""
    for tensor in tensors:
        if isinstance(tensor, torch.Tensor) and not torch.nn.parameter.is_lazy(tensor):
            local = shards.local(tensor)
            is_plain = type(local) in (torch.Tensor, torch.nn.Parameter) and not (local.is_quantized or local.is_nested)
            if is_plain and local.device.type in ("cpu", "cuda") and local.layout is torch.strided:
                yield local


def weights(state: StateMap, rank: int) -> dict[str, torch.Tensor]:
    """Return the modules' parameters and buffers, under the names that a checkpoint gives them."""
    modules = _references(state, "models")
    for name, part in state.of_kind("objects").items():
        if isinstance(part, ObjectState) and isinstance(part.thing, torch.nn.Module):
            modules[f"ranks/{rank}/{name}"] = part.thing
    return {
        f"{prefix}/{name}": local
        for prefix, module in modules.items()
        for name, tensor in by_bare_name(module, [*module.named_parameters(), *module.named_buffers()]).items()
        for local in _local_parts([tensor])
    }


def optimizer_tensors(stepping: Iterable[torch.optim.Optimizer]) -> list[torch.Tensor]:
    """Return the parameters and the state of these optimizers."""
    found: list[object] = []
    for optimizer in stepping:
        found += parameters_of(optimizer)
        slots = getattr(optimizer, "state", {}).values()
        found += [value for each in slots if isinstance(each, dict) for value in each.values()]
    return list(_local_parts(found))


def bytes_to_save(state: StateMap, ranks: Ranks) -> int:
    """Estimate this rank's share of a checkpoint."""
    tensors = [*weights(state, ranks.rank).values(), *optimizer_tensors(with_inner_optimizers(*optimizers(state)))]
    size = sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())
    models = _references(state, "models").values()
    is_sharded = any(shards.is_sharded(parameter) for model in models for parameter in model.parameters())
    return size if is_sharded else size // ranks.size
