"""Sorts a dict whose keys the saver chose, by what each value looks like."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from harness.checkpoint.deferred import AnyTensor, loaded
from harness.checkpoint.hook_view import LIST_KEYS
from harness.checkpoint.saved import Position, SavedState

# Most telling first. An epoch is not among them: its length is unknown, and savers count it from 0 or from 1.
_BATCH_KEYS = ("batches", "batches_trained", "steps_completed", "iteration", "total_batches")
_STEP_KEYS = ("global_step", "global_steps", "num_updates", "step", "steps", "iter_num", "iter")
_RNG_KEY = re.compile("rng|random", re.IGNORECASE)
_DEEPEST = 3


def is_weights(value: Any) -> bool:
    if not (isinstance(value, Mapping) and value and all(isinstance(key, str) for key in value)):
        return False
    return all(
        isinstance(item, AnyTensor) or key.endswith(("_extra_state", "_packed_params")) for key, item in value.items()
    )


def _kind_of(value: Any) -> str | None:
    if not isinstance(value, Mapping):
        return None
    if "param_groups" in value:
        return "optimizers"
    if "last_epoch" in value or "_schedulers" in value or "base_lrs" in value:
        return "lr_schedulers"
    if "scale" in value and "growth_factor" in value:
        return "scaler_state_dict"
    if "loss_scaler0" in value:
        return "amp_state"
    # Counters are often tensors too.
    return "models" if is_weights(value) and any(getattr(item, "ndim", 0) for item in value.values()) else None


def rng_states(name: str, value: Any) -> dict[str, Any]:
    """The generators' states in `value`, under Determined's keys. Every tool spells them its own way."""
    if isinstance(value, AnyTensor):
        if value.dtype != torch.uint8 or re.search("xla|mps|npu|xpu|mlu|hpu", name):
            return {}
        return {"gpu_rng_state" if re.search("cuda|gpu", name) else "cpu_rng_state": value}
    if isinstance(value, Mapping):
        if "bit_generator" in value:
            return {"np_rng_state": value}
        return {
            key: state for inner, item in value.items() for key, state in rng_states(f"{name} {inner}", item).items()
        }
    if not isinstance(value, list | tuple) or not value:
        return {}
    if isinstance(value[0], str) and len(value) == 5:
        return {"np_rng_state": (value[0], np.asarray(value[1], np.uint32), *value[2:])}
    if isinstance(value[0], int) and len(value) == 3 and isinstance(value[1], list | tuple):
        return {"random_rng_state": (value[0], tuple(value[1]), value[2])}
    return rng_states(name, value[0])  # one for each device


def sort_by_shape(saved: SavedState, state: Mapping[Any, Any], where: str) -> None:
    """Add what `state` holds to `saved.fields`. The rest stays under its own keys, for hooks and the report."""
    if is_weights(state) and state.keys().isdisjoint((*_BATCH_KEYS, *_STEP_KEYS)):
        add(saved, "models", state, "model")
        return
    # A state dict to which someone has added a counter or two.
    if weights := {key: value for key, value in state.items() if isinstance(value, AnyTensor) and "." in str(key)}:
        add(saved, "models", weights, "model")
        state = {key: value for key, value in state.items() if key not in weights}
    for key, value in state.items():
        if not _sort_entry(saved, str(key), value, _DEEPEST):
            saved.fields[str(key)] = value
    saved.position = saved.position or _position_in(state, where)
    if saved.position is not None:
        saved.fields.pop(saved.position.source.removeprefix(f"{where}: "), None)


def add(saved: SavedState, kind: str, value: Any, label: str) -> None:
    items = saved.fields.setdefault(LIST_KEYS[kind], [])
    saved.labels[f"{kind}/{len(items)}"] = label
    items.append(value)


def _sort_entry(saved: SavedState, label: str, value: Any, depth: int) -> bool:
    if _RNG_KEY.search(label) and (states := rng_states(label, value)):
        saved.fields.setdefault("rng_state", {}).update(states)
    elif (kind := _kind_of(value)) in LIST_KEYS:
        add(saved, kind, value, label)
    elif kind is not None:
        saved.fields[kind] = value
    elif depth and isinstance(value, list | tuple) and value and all(_kind_of(item) for item in value):
        for item in value:
            _sort_entry(saved, label, item, depth - 1)
    elif depth and label != "callbacks" and _holds_state(value, depth):
        for key, item in value.items():
            # `{"ema": {"module": weights, "updates": 9}}` is the EMA's, whatever its inner key.
            if not _sort_entry(saved, f"{label}.{key}", item, depth - 1):
                saved.fields[f"{label}.{key}"] = item
        saved.wholes[label] = value
    else:
        return False
    return True


def _holds_state(value: Any, depth: int) -> bool:
    items = value.values() if isinstance(value, Mapping) and depth else ()
    return any(_kind_of(item) or _holds_state(item, depth - 1) for item in items)


def _position_in(state: Mapping[Any, Any], where: str) -> Position | None:
    nested = {
        f"{outer}.{k}": v
        for outer, inner in state.items()
        if _may_hold_counters(outer, inner)
        for k, v in inner.items()
    }
    for candidates in (state, nested):
        for wanted in (*_BATCH_KEYS, *_STEP_KEYS):
            for key, value in candidates.items():
                if str(key).rpartition(".")[2] == wanted and (count := as_count(value)) is not None:
                    return Position(count, f"{where}: {key}", counts_steps=wanted in _STEP_KEYS)
    return None


def _may_hold_counters(key: Any, value: Any) -> bool:
    # Settings have a `steps` too, which is a goal and not a position.
    is_settings = re.search("arg|conf|cfg|param|opt|ema|callback", str(key), re.IGNORECASE)
    return isinstance(value, Mapping) and not is_settings and _kind_of(value) is None


def as_count(value: Any) -> int | None:
    if isinstance(value, AnyTensor) and all(size == 1 for size in value.shape):
        value = loaded(value).item()
    if isinstance(value, bool) or not isinstance(value, int | float | np.integer):
        return None
    return int(value) if 0 <= value < 2**53 and value == int(value) else None
