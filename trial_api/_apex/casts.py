"""The casts of O2 and O3: of a model's weights, and of what goes into it and comes out."""

import contextlib
import copy
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules.batchnorm import _BatchNorm

from trial_api._apex.options import ApexOptions


def cast_model(model: Module, options: ApexOptions) -> None:
    dtype = options.cast_model_type
    if dtype is not None:
        layers = {layer for layer in model.modules() if not _stays_fp32(layer, options)}
        for layer in layers:
            layer._buffers.update({name: _cast(buffer, dtype) for name, buffer in layer._buffers.items()})
        if options.has_master_weights:
            for layer in (layer for layer in model.modules() if any(True for _ in layer.parameters())):
                layer.forward = _WithCastWeights(layer, [each for each in layer.modules() if each in layers], dtype)
        else:
            for parameter in (parameter for layer in layers for parameter in layer.parameters(recurse=False)):
                parameter.data = _cast(parameter.data, dtype)
    if dtype or options.cast_model_outputs:
        model.forward = _WithCastEnds(model.forward, dtype, options.cast_model_outputs or torch.float32)


def _stays_fp32(layer: Module, options: ApexOptions) -> bool:
    return options.keeps_batchnorm_fp32 and isinstance(layer, _BatchNorm)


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


# Classes, not closures, so that a deep copy of the model calls the copy's weights.


class _WithCastEnds:
    def __init__(self, forward: Callable[..., Any], inputs: torch.dtype | None, outputs: torch.dtype) -> None:
        self.__wrapped__ = forward
        self._inputs, self._outputs = inputs, outputs

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = _cast((args, kwargs), self._inputs)
        return _cast(self.__wrapped__(*args, **kwargs), self._outputs)


class _WithCastWeights:
    """The parameters themselves are the master weights, and each call computes with casts of them.

    So optimizers, backends and checkpoints see an fp32 model. Every layer has this, since any may be called alone.
    """

    def __init__(self, layer: Module, cast_layers: list[Module], dtype: torch.dtype) -> None:
        self.__wrapped__ = layer.forward
        self._layers = cast_layers
        self._dtype = dtype

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._swapped():
            return self.__wrapped__(*args, **kwargs)

    @contextlib.contextmanager
    def _swapped(self) -> Iterator[None]:
        slots: list[tuple[Any, str, torch.Tensor]] = [
            (layer._parameters, name, master)
            for layer in self._layers
            for name, master in layer._parameters.items()
            if master is not None and master.is_floating_point() and master.dtype != self._dtype
        ]
        casts = {master: master.to(self._dtype) for master in dict.fromkeys(master for *_, master in slots)}
        try:
            for parameters, name, master in slots:
                parameters[name] = casts[master]
            yield
        finally:
            for parameters, name, master in slots:
                parameters[name] = master
