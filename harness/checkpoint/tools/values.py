"""A checkpoint's contents in one spelling, so that they compare equal however they were saved."""

import collections
import math
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
import xxhash

from harness.checkpoint.format.lazy_tensor import AnyTensor, Pickled, leaves, loaded
from harness.checkpoint.format.saved_state import SavedState
from harness.checkpoint.restore.renaming import is_a_copy, without_wrapper_prefixes
from harness.checkpoint.state.optimizers import has_torchs_shape, parameter_keys, rekeyed

_LONGEST_LIST = 1024  # NumPy's generator state is saved as an array by some and as a list by others


def bare_weights(saved: SavedState, name: str) -> dict[str, Any]:
    """Strip wrappers' prefixes. With no live model to ask, a `module.` that starts every name is taken for DDP's."""
    weights = {without_wrapper_prefixes(key): value for key, value in saved.parts[name].items()}
    while saved.manifest is None and weights and all(key.startswith("module.") for key in weights):
        weights = {key.removeprefix("module."): value for key, value in weights.items()}
    return weights


def models_in_order(saved: SavedState) -> dict[str, str]:
    """Number the models anew, with copies last. Return each one's saved part by its new name."""
    names = sorted(saved.of_kind("models"), key=lambda name: is_a_copy(saved.labels.get(name, "")))
    return {f"models/{index}": name for index, name in enumerate(names)}


def tidy_parts(saved: SavedState) -> dict[str, Any]:
    return saved.parts | {name: bare_weights(saved, old) for name, old in models_in_order(saved).items()}


def by_position(optimizer: Any) -> Any:
    return rekeyed(optimizer, range(len(parameter_keys(optimizer)))) if has_torchs_shape(optimizer) else optimizer


def plain(value: Any) -> Any:
    """Return a tensor, or else something that JSON can hold. A scalar, such as a step count, becomes a number."""
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.size <= _LONGEST_LIST:
        value = value.tolist()
    if isinstance(value, np.ndarray) and value.ndim:
        is_numeric = value.dtype.kind in "biufc"
        return torch.from_numpy(value.astype(value.dtype.newbyteorder("="))) if is_numeric else repr(value)
    if isinstance(value, AnyTensor | np.generic | np.ndarray):
        if value.ndim:
            return value
        value = (loaded(value) if isinstance(value, AnyTensor) else value).item()
    if isinstance(value, float) and math.isfinite(value) and value.is_integer():
        return int(value)
    if isinstance(value, list | tuple | collections.deque):
        return [plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, Pickled):
        return f"pickled {value.type_name} {xxhash.xxh3_64_hexdigest(value.raw)}"
    return value if value is None or isinstance(value, int | float | str) else repr(value)


def flattened(part: Any, name: str) -> dict[str, Any]:
    return {path: plain(value) for path, value in leaves(part, name)}
