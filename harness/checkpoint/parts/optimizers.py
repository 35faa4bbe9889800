"""Optimizer state, keyed by parameter name instead of position."""

from collections.abc import Mapping
from typing import Any

import torch

from harness.checkpoint.parts.base import Apply, Part
from harness.checkpoint.parts.models import NamedTensors
from harness.checkpoint.report import RestoreReport

_SCHEDULER_KEYS = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}


def has_torchs_shape(state: Any) -> bool:
    """Whether it can be keyed by parameter. An optimizer that combines others may have a state of any shape."""
    groups = state.get("param_groups") if isinstance(state, Mapping) else None
    if not (isinstance(groups, list | tuple) and isinstance(state.get("state"), Mapping)):
        return False
    return all(isinstance(group, Mapping) and isinstance(group.get("params"), list | tuple) for group in groups)


def inner_optimizers(optimizer: object) -> dict[str, torch.optim.Optimizer]:
    """Those that it steps, as SAM and Lookahead do, by attribute."""
    return {name: inner for name, inner in vars(optimizer).items() if isinstance(inner, torch.optim.Optimizer)}


def parameter_keys(state: Mapping[str, Any]) -> list[Any]:
    return [key for group in state["param_groups"] for key in group["params"]]


def rekeyed(state: Mapping[str, Any], new_keys: list[Any] | range) -> dict[str, Any]:
    """An optimizer's state dict with its parameters, in order, called `new_keys`."""
    new = dict(zip(parameter_keys(state), new_keys, strict=True))
    return {
        **state,
        "state": {new.get(key, key): slots for key, slots in state["state"].items()},
        "param_groups": [{**group, "params": [new[key] for key in group["params"]]} for group in state["param_groups"]],
    }


class OptimizerState(Part):
    def __init__(self, optimizer: torch.optim.Optimizer, parameters: NamedTensors) -> None:
        self._optimizer = optimizer
        self._parameters = parameters

    def _names_by_group(self) -> list[list[str]]:
        names = {id(parameter): name for name, parameter in self._parameters().items()}
        return [[names[id(parameter)] for parameter in group["params"]] for group in self._optimizer.param_groups]

    def capture(self) -> Any:
        state = self._optimizer.state_dict()
        if not has_torchs_shape(state):
            return state
        return rekeyed(state, [name for group in self._names_by_group() for name in group])

    def match(self, name: str, saved: Any, report: RestoreReport) -> Apply:
        if not has_torchs_shape(saved):
            return lambda: self._optimizer.load_state_dict(saved)
        live_names = self._names_by_group()
        if not all(isinstance(key, str) for key in parameter_keys(saved)):  # a hook rebuilt it by position
            sizes, live_sizes = ([len(g["params"]) for g in saved["param_groups"]], [len(g) for g in live_names])
            if sizes != live_sizes:
                report.mismatches.append((name, f"has groups of {sizes} parameters saved and {live_sizes} here"))
                return lambda: None
            saved = rekeyed(saved, [key for group in live_names for key in group])
        self._match_grouping(name, [group["params"] for group in saved["param_groups"]], live_names, report)
        groups = list(saved["param_groups"])
        for index, live_group in enumerate(self._optimizer.param_groups[: len(groups)]):
            groups[index] = self._match_settings(f"{name} (group {index})", groups[index], live_group, report)
        return lambda: self._apply({**saved, "param_groups": groups}, report.recast)

    def _match_grouping(self, name: str, saved: list[list[str]], live: list[list[str]], report: RestoreReport) -> None:
        known = self._parameters()
        if unknown := [key for group in saved for key in group if key not in known]:
            report.mismatches.append((name, f"has state for {len(unknown)} unknown parameters, such as {unknown[0]}"))
        elif len(saved) < len(live):
            report.mismatches.append((name, f"has {len(saved)} parameter groups saved and {len(live)} here"))
        elif [set(group) for group in saved] != [set(group) for group in live]:
            report.adapted.append(f"{name} takes its saved parameter groups, which are not those it was built with.")

    def _match_settings(
        self, name: str, saved: dict[str, Any], live: dict[str, Any], report: RestoreReport
    ) -> dict[str, Any]:
        only_saved = sorted(saved.keys() - live.keys() - _SCHEDULER_KEYS)
        only_live = sorted(getattr(self._optimizer, "defaults", {}).keys() - saved.keys() - _SCHEDULER_KEYS)
        # A new torch adds a setting, and so may a trial. More on both sides means another algorithm.
        if only_live and len(only_saved) > 1:
            fault = f"was saved by another kind of optimizer, with {', '.join(only_saved)}"
            report.mismatches.append((name, fault))
        settings = live | saved
        if "initial_lr" in live and "initial_lr" not in saved:
            # Most schedulers multiply the current rate, so a new one needs the rate that it set itself.
            settings["lr"] = live["lr"]
            report.adapted.append(f"{name} was saved without a scheduler, so the schedule starts at lr {live['lr']}.")
        elif "initial_lr" in saved and "initial_lr" not in live:
            report.adapted.append(f"{name} was saved with a scheduler and has none now, so lr stays {saved['lr']}.")
        return settings

    def _apply(self, saved: dict[str, Any], recast: set[str]) -> None:
        optimizer, parameters = self._optimizer, self._parameters()
        for index, group in enumerate(saved["param_groups"]):
            if index == len(optimizer.param_groups):
                optimizer.param_groups.append(dict(group, params=[]))
            optimizer.param_groups[index]["params"][:] = [parameters[key] for key in group["params"]]
        groups = optimizer.param_groups
        optimizer.load_state_dict(rekeyed(saved, range(len(parameter_keys(saved)))))
        _move_back_into(groups, optimizer)
        # torch casts all state to the parameter's dtype, and mangles text. Put those back.
        for key in (saved["state"].keys() & parameters.keys()) - recast:
            slots, loaded = saved["state"][key], getattr(optimizer, "state", {}).get(parameters[key])
            if not (isinstance(slots, dict) and isinstance(loaded, dict)):
                continue
            for slot in slots.keys() & loaded.keys():
                if isinstance(slots[slot], torch.Tensor):
                    if slots[slot].dtype != loaded[slot].dtype:
                        loaded[slot] = slots[slot].to(loaded[slot].device)
                elif isinstance(slots[slot], str):
                    loaded[slot] = slots[slot]


def _move_back_into(groups: list[dict[str, Any]], optimizer: torch.optim.Optimizer) -> None:
    """torch replaces the groups, while the trial may hold one of them, or a tensor that is its learning rate."""
    replacements = optimizer.param_groups
    for group, replacement in zip(groups, replacements, strict=True):
        for key, value in replacement.items():
            old = group.get(key)
            if isinstance(old, torch.Tensor) and isinstance(value, torch.Tensor) and old.shape == value.shape:
                old.detach().copy_(value)
            else:
                group[key] = value
    for holder in (optimizer, *inner_optimizers(optimizer).values()):
        if vars(holder).get("param_groups") is replacements:
            holder.param_groups = groups
