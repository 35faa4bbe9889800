"""The casts that O2 and O3 apply to a model's weights, inputs and outputs."""

import copy
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch.nn import Module

from trial_api._apex.options import ApexOptions
from trial_api._torch_internals import BatchNorm, own_buffers


def cast_model(model: Module, options: ApexOptions) -> None:
    dtype = options.cast_model_type
    for layer in model.modules():
        if dtype is None or (options.keeps_batchnorm_fp32 and isinstance(layer, BatchNorm)):
            continue
        own_buffers(layer).update({name: _cast(buffer, dtype) for name, buffer in own_buffers(layer).items()})
        for parameter in layer.parameters(recurse=False):
            parameter.data = _cast(parameter.data, dtype)
    if dtype or options.cast_model_outputs:
        model.forward = _WithCastEnds(model.forward, dtype, options.cast_model_outputs or torch.float32)


def _cast(value: Any, dtype: torch.dtype | None) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(dtype) if value.is_floating_point() else value
    if isinstance(value, MutableMapping):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = _cast(item, dtype)
        return result
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        items = [_cast(item, dtype) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


class _WithCastEnds:
    # A class, not a closure, so that a deep copy of the model calls the copy's weights.
    def __init__(self, forward: Callable[..., Any], inputs: torch.dtype | None, outputs: torch.dtype) -> None:
        self.__wrapped__ = forward
        self._inputs, self._outputs = inputs, outputs

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = _cast((args, kwargs), self._inputs)
        return _cast(self.__wrapped__(*args, **kwargs), self._outputs)
