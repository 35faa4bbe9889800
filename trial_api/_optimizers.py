"""Helpers for anything that `wrap_optimizer` accepts, which need not be a `torch.optim.Optimizer`."""

import torch
from torch.optim import Optimizer


def parameters_of(*optimizers: Optimizer) -> list[torch.Tensor]:
    return [parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]]


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Return whether hooks can be registered. An optimizer that wraps another often skips `Optimizer.__init__`."""
    try:
        optimizer.register_step_pre_hook(lambda *_: None).remove()
    except AttributeError:
        return False
    return True


def match_state_to_parameters(optimizer: Optimizer) -> None:
    """Give state that was made early, as Adagrad's is, the device and dtype that its parameters have now."""
    if getattr(optimizer, "state", None):
        optimizer.load_state_dict(optimizer.state_dict())
