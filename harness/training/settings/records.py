"""Settings as plain values, which a checkpoint can store and two runs can compare."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from harness.checkpoint.state.optimizers import IMPLEMENTATION_KEYS, SCHEDULER_KEYS
from harness.training.data.fingerprint import fingerprint
from trial_api._runtime import has_state_dict

_LONGEST_LIST = 64  # a longer one, such as a rate for every step, is recorded by its fingerprint
# These say where a scheduler is, and not how it was built.
_POSITION_KEYS = {"last_epoch", "_step_count", "_last_lr", "_get_lr_called_within_step", "_is_initial", "verbose"}
# torch's schedulers never change these, so a saved value is the one that the saver built.
_CONSTANT_KEYS = {
    *("base_lrs", "max_lrs", "min_lrs", "eta_min", "T_max", "T_0", "T_mult", "total_steps", "total_iters", "t_initial"),
    *("step_size", "gamma", "milestones", "_milestones", "_schedule_phases", "total_size", "step_ratio", "power"),
    *("factor", "start_factor", "end_factor", "patience", "cooldown", "threshold"),
    *SCHEDULER_KEYS,
}


class Change(NamedTuple):
    name: str
    before: Any
    now: Any


def plain(value: Any) -> Any:
    """Return `value` in JSON's types. What has no such form becomes None, and so never counts as changed."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return plain(value.item()) if value.ndim == 0 else fingerprint(value)
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value)
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: plain(item) for key, item in value.items() if key not in _POSITION_KEYS}
    if isinstance(value, Mapping):
        return repr(dict(sorted(value.items(), key=repr)))
    if isinstance(value, list | tuple):
        items = [plain(item) for item in value]
        return items if len(items) <= _LONGEST_LIST else fingerprint(items)
    if has_state_dict(value) and hasattr(value, "optimizer"):  # a scheduler inside another
        return plain(value.state_dict())
    return value if isinstance(value, int | float | str) else None


def group_record(group: Mapping[str, Any]) -> dict[str, Any]:
    """Return a parameter group's settings. Its `lr` is the base rate, from before a scheduler applied its factor."""
    settings = {key: value for key, value in group.items() if key != "params" and key not in IMPLEMENTATION_KEYS}
    if "initial_lr" in settings:
        settings["lr"] = settings.pop("initial_lr")
    return {str(key): plain(value) for key, value in settings.items()}


def changes(before: Any, now: Any, name: str = "") -> Iterator[Change]:
    """Yield the values that differ. A key that only one side has is passed over, as torch's versions differ in keys."""
    if isinstance(before, dict) and isinstance(now, dict):
        for key in now:
            if key in before:
                yield from changes(before[key], now[key], f"{name}/{key}" if name else key)
    elif _are_parallel(before, now) and any(isinstance(item, dict) for item in now):
        for index, pair in enumerate(zip(before, now, strict=True)):
            yield from changes(*pair, f"{name}/{index}")
    elif before != now:
        yield Change(name, before, now)


def merged(kept: Any, other: Any, before: Any, now: Any) -> Any:
    """Return the state `kept`, with the values of `other` wherever the records `before` and `now` differ."""
    if not any(changes(before, now)):
        return kept
    if all(type(side) is dict for side in (kept, other, before, now)):
        shared = kept.keys() & other.keys() & before.keys() & now.keys()
        return kept | {key: merged(kept[key], other[key], before[key], now[key]) for key in shared}
    if _are_parallel(kept, other, before, now):
        return type(kept)(map(merged, kept, other, before, now))
    return other


def inferred_record(saved: Any, built: Any, hyperparameters: Sequence[Change], key: str = "") -> Any:
    """Return how the saver built a state that came without a record, as far as its saved values tell.

    They tell of constants, and of a value that has changed just as a hyperparameter has. The rest is taken to have
    been built as it is now.
    """
    if key in _CONSTANT_KEYS or any((saved, built) == (each.before, each.now) for each in hyperparameters):
        return saved
    if isinstance(saved, dict) and isinstance(built, dict):
        return {key: inferred_record(saved[key], built[key], hyperparameters, key) for key in built if key in saved}
    if _are_parallel(saved, built):
        return [inferred_record(*pair, hyperparameters) for pair in zip(saved, built, strict=True)]
    return built


def _are_parallel(*sides: Any) -> bool:
    return all(type(side) in (list, tuple) for side in sides) and len(set(map(len, sides))) == 1
