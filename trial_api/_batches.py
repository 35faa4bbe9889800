"""Measuring and moving batches of any structure."""

import copy
import logging
from collections.abc import Mapping, Sequence, Sized
from typing import Any, TypeAlias

import numpy as np
import torch

_Array: TypeAlias = "torch.Tensor | np.ndarray[Any, Any]"
TorchData: TypeAlias = "Mapping[str, _Array] | Sequence[_Array] | _Array"

_CPU = torch.device("cpu")
_log = logging.getLogger("trial_api")


def data_length(data: Any) -> int:
    """Return the first dimension of the first array in `data`, or the length of a list of plain values."""
    if isinstance(data, torch.Tensor | np.ndarray):
        return len(data) if data.ndim else 1
    if isinstance(data, int | float | str | bytes):
        return 1
    if isinstance(data, Mapping | list | tuple):
        fields = list(data.values() if isinstance(data, Mapping) else data)
        for field in fields:
            if isinstance(field, Mapping | list | tuple) or len(getattr(field, "shape", ())) > 0:
                return data_length(list(field) if isinstance(field, tuple) else field)  # texts collate to a tuple
        return 1 if isinstance(data, Mapping | tuple) else len(fields)
    if isinstance(data, Sized):
        return len(data)
    raise TypeError(f"Cannot count the records in a {type(data).__name__}. Override get_batch_length.")


def to_device(data: Any, device: torch.device, warned_types: set[type] | None = None) -> Any:
    """Return `data` in the same structure, with its tensors and numeric arrays on `device`."""
    if isinstance(data, torch.Tensor):
        return data if data.is_cpu and device == _CPU else data.to(device)
    warned_types = set() if warned_types is None else warned_types
    if type(data) in (list, tuple):
        return type(data)([to_device(item, device, warned_types) for item in data])
    if callable(getattr(data, "to", None)):
        return data.to(device)
    if isinstance(data, dict):
        moved = copy.copy(data)
        for key, item in data.items():
            moved[key] = to_device(item, device, warned_types)
        return moved
    if isinstance(data, list | tuple):
        items = [to_device(item, device, warned_types) for item in data]
        return type(data)(*items) if hasattr(data, "_fields") else type(data)(items)
    if isinstance(data, np.ndarray) and data.dtype.kind in "biufc":
        return torch.from_numpy(np.require(data, requirements=["C", "W"])).to(device)
    if type(data) not in warned_types:
        warned_types.add(type(data))
        _log.warning("A batch holds a %s, which has no .to() and stays where it is.", type(data).__name__)
    return data
