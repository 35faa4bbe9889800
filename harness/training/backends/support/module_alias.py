"""Gives a model `.module`, which Determined's trials use since its `wrap_model` returned a DDP wrapper."""

import functools
import sys
from typing import Any

import torch
from torch.nn import Module

from trial_api._runtime import torch_internals


def with_module_attribute(model: Module) -> Module:
    """Return a second object with the model's attributes. `model.module = model` would make unwrapping endless."""
    is_traced = isinstance(model, torch.jit.ScriptModule | torch.fx.GraphModule)
    is_compiled = hasattr(model, torch_internals.COMPILED_CHILD)
    if "determined.pytorch" not in sys.modules or hasattr(model, "module") or is_traced or is_compiled:
        return model
    return _share_attributes(_empty_handle(type(model)), model)


def _share_attributes(handle: Module, model: Module) -> Module:
    object.__setattr__(handle, "__dict__", vars(model))
    return handle


def _empty_handle(base: Any) -> Module:
    return object.__new__(_handle_class(base))


@functools.cache
def _handle_class(base: type[Module]) -> type[Module]:
    def reduce(self: Module, _: int) -> Any:
        return _empty_handle, (base,), self.__getstate__()

    members = {"module": property(lambda self: _share_attributes(object.__new__(base), self)), "__reduce_ex__": reduce}
    return type(base.__name__, (base,), members | {"__module__": base.__module__})
