"""The numbers that a trial builds into its models and other restored objects, such as a temperature or a decay."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from harness.training.settings.records import Change, plain
from trial_api._runtime import has_state_dict


class Constants:
    """The attributes that are numbers, and the buffers of one float, as the trial built them."""

    def __init__(self, holders: Mapping[str, Any], models: Sequence[torch.nn.Module]) -> None:
        self._attributes: dict[str, tuple[Any, str]] = {}
        for label, holder in holders.items():
            for name, value in getattr(holder, "__dict__", {}).items():
                if isinstance(value, int | float):
                    self._attributes[f"{label}/{name}"] = holder, name
        for index, model in enumerate(models):
            for path, buffer in model.named_buffers():
                if _is_one_float(buffer):
                    inner, _, name = path.rpartition(".")
                    self._attributes[f"models/{index}/{path}"] = model.get_submodule(inner), name
        self._built = self._values()

    @functools.cached_property
    def record(self) -> dict[str, Any]:
        """Return the built values of the saved constants. Others, like a start time, would make equal runs differ."""
        holders = {
            id(holder): holder for holder, _ in self._attributes.values() if not isinstance(holder, torch.nn.Module)
        }
        states = {identity: holder.state_dict() for identity, holder in holders.items() if has_state_dict(holder)}
        return {
            label: plain(self._built[label])
            for label, (holder, name) in self._attributes.items()
            if label.startswith("models/") or _has_key(states.get(id(holder)), name)
        }

    def reconcile(self, record: Mapping[str, Any], hyperparameters: Sequence[Change]) -> Iterator[str]:
        """Give each constant that training never changed the value that is built now, and yield a line for the log."""
        for label, restored in self._values().items():
            (holder, name), built = self._attributes[label], self._built[label]
            if restored == built or not isinstance(restored, int | float):
                continue
            if record.get(label) == restored or _changed_with_a_hyperparameter(name, restored, built, hyperparameters):
                if isinstance(held := getattr(holder, name), torch.Tensor):
                    held.detach().fill_(built)
                else:
                    setattr(holder, name, built)
                yield f"{label} was {restored} and is now {built}."

    def _values(self) -> dict[str, Any]:
        values: dict[str, Any] = {
            label: getattr(holder, name, None) for label, (holder, name) in self._attributes.items()
        }
        return {label: value.item() if _is_one_float(value) else value for label, value in values.items()}


def _has_key(state: Any, attribute: str) -> bool:
    return isinstance(state, Mapping) and (attribute in state or attribute.strip("_") in state)


def _is_one_float(value: Any) -> bool:
    return type(value) is torch.Tensor and value.numel() == 1 and value.is_floating_point() and not value.is_meta


def _changed_with_a_hyperparameter(name: str, restored: float, built: float, hyperparameters: Sequence[Change]) -> bool:
    """Guess without a record. A counter may equal a whole number by chance, so for those the names must agree too."""
    return any(
        (restored, built) == (each.before, each.now) and (isinstance(built, float) or name.strip("_") in each.name)
        for each in hyperparameters
    )
