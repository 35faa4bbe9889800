"""fp32 master weights. The optimizer trains them, and in a `state_dict` they stand in for the model's own."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import Module, Parameter

Originals = dict[torch.Tensor, torch.Tensor]


def master_of(weight: torch.Tensor) -> torch.Tensor:
    """Return the tensor that an optimizer trains for this weight: its master if it has one, or else itself."""
    return getattr(weight, "master_weight", weight)


def originals_of(models: Iterable[Module]) -> Originals:
    """Copy the models' weights. Call it before the cast, which rounds them."""
    return {weight: weight.detach().clone() for model in models for weight in model.parameters()}


def link(weight: torch.Tensor, master: torch.Tensor) -> None:
    vars(weight)["master_weight"] = master


def save_masters_of(models: Iterable[Module]) -> None:
    for layer in {layer for model in models for layer in model.modules()}:
        layer.register_state_dict_post_hook(_save)
        layer.register_load_state_dict_pre_hook(_load)


def _weights_with_masters(layer: Module, prefix: str) -> dict[str, torch.Tensor]:
    weights = layer.named_parameters(recurse=False, remove_duplicate=False)
    return {prefix + name: weight for name, weight in weights if master_of(weight) is not weight}


def _save(layer: Module, state: dict[str, Any], prefix: str, _: object) -> None:
    state.update({key: _sync_master(weight).detach() for key, weight in _weights_with_masters(layer, prefix).items()})


def _load(layer: Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    for key, weight in _weights_with_masters(layer, prefix).items():
        master_of(weight).detach().copy_(state.get(key, master_of(weight)))


@torch.no_grad()
def _sync_master(weight: torch.Tensor) -> torch.Tensor:
    """Copy into the master whatever the trial wrote into the weight, as by clamping it, and return the master."""
    master = master_of(weight)
    return master.copy_(torch.where(weight == master.to(weight.dtype), master, weight))


class Masters:
    """Replaces each of an optimizer's weights that has been cast with its master."""

    def __init__(self, optimizer: torch.optim.Optimizer, originals: Originals) -> None:
        self._weights: list[torch.Tensor] = []
        for group in optimizer.param_groups:
            for index, weight in enumerate(group["params"]):
                if weight in originals and originals[weight].dtype != weight.dtype:
                    if master_of(weight) is weight:
                        _add_master(weight, originals[weight])
                    group["params"][index] = master_of(weight)
                    if weight in getattr(optimizer, "state", ()):
                        optimizer.state[master_of(weight)] = optimizer.state.pop(weight)
                    self._weights.append(weight)

    def before_backward(self) -> None:
        for weight in self._weights:
            master_of(weight).requires_grad = weight.requires_grad

    def before_step(self) -> None:
        for weight in self._weights:
            _sync_master(weight)

    @torch.no_grad()
    def after_step(self) -> None:
        for weight in self._weights:
            weight.copy_(master_of(weight))
            master_of(weight).grad = None  # `model.zero_grad()` would not reach it


def _add_master(weight: torch.Tensor, values: torch.Tensor) -> None:
    trains = weight.requires_grad
    link(weight, Parameter(values, trains))
    weight.requires_grad_().register_post_accumulate_grad_hook(_move_gradient_to_master)
    weight.requires_grad = trains


def _move_gradient_to_master(weight: torch.Tensor) -> None:
    if weight.grad is not None:
        master = master_of(weight)
        gradient, weight.grad = weight.grad.to(master.dtype), None
        master.grad = gradient if master.grad is None else master.grad + gradient
