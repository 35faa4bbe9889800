"""Finds what a trial holds in its attributes without wrapping it, so that another tool's state can reach it too."""

import inspect
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from harness.checkpoint.foreign.kinds import Kind, kind_named
from harness.checkpoint.restore.report import RestoreReport
from harness.checkpoint.restore.weight_copies import weights_in
from harness.checkpoint.state.aliases import memory_of
from harness.training.callbacks import overrides
from harness.training.live_trial import LiveTrial
from trial_api import PyTorchCallback
from trial_api._runtime import has_state_dict

_CONTAINERS = (list, tuple, dict, OrderedDict)


class _Attributes:
    """Gives a `state_dict` to attributes that hold weights, and to the numbers beside them."""

    def __init__(self, owner: object, names: list[str]) -> None:
        self._owner = owner
        self._names = names

    def state_dict(self) -> dict[str, Any]:
        values = {name: getattr(self._owner, name) for name in self._names}
        return {name: value.state_dict() if has_state_dict(value) else value for name, value in values.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in self._names:
            value = getattr(self._owner, name)
            if has_state_dict(value):
                value.load_state_dict(state[name])
            elif tensors := weights_in(value):
                for path, saved in weights_in(state[name]).items():
                    tensors[path].detach().copy_(saved)
            else:
                setattr(self._owner, name, state[name])


def held_state(live: LiveTrial) -> dict[str, object]:
    """Return the unwrapped copies of weights, optimizers, schedulers and scalers, each as a thing with a state dict."""
    return dict(_Search(live).found())


def fill_averages(live: LiveTrial, report: RestoreReport) -> None:
    """Give each averaged copy that the checkpoint has nothing for its model's weights, so that those are scored."""
    for label, thing in held_state(live).items():
        is_an_average = Kind.AVERAGE in (kind_named(label), kind_named(type(thing).__name__))
        if label in report.restored or not (is_an_average and isinstance(thing, torch.nn.Module)):
            continue
        shapes = [weight.shape for weight in thing.parameters()]
        for model in [each for each in live.run.models if [weight.shape for weight in each.parameters()] == shapes][:1]:
            # torch's AveragedModel has its count of updates before the model's buffers.
            buffers = zip(reversed([*thing.buffers()]), reversed([*model.buffers()]), strict=False)
            for own, source in (*zip(thing.parameters(), model.parameters(), strict=True), *buffers):
                if own.shape == source.shape:
                    own.detach().copy_(source.detach())
            report.adapted.append(f"The checkpoint has no {label}, so that takes the model's weights.")


class _Search:
    def __init__(self, live: LiveTrial) -> None:
        self._live = live
        saved = [*live.run.saved_objects(), *live.callbacks.by_name.values()]
        # What a wrapped object holds is taken to be in its state, as a SequentialLR's schedulers are.
        stateful = [thing for thing in saved if has_state_dict(thing) and not self._is_a_plain_callback(thing)]
        inner = [item for thing in stateful for value in _attributes(thing).values() for item in _items(value)]
        modules = [thing for thing in (*saved, *inner) if isinstance(thing, torch.nn.Module)]
        tensors = [tensor for module in modules for tensor in (*module.parameters(), *module.buffers())]
        self._seen = {id(thing) for thing in (*stateful, *inner, *tensors, live.trial, live.context)}
        self._memory = set(map(memory_of, tensors)) - {None}

    def found(self) -> Iterator[tuple[str, object]]:
        trial = self._live.trial
        callbacks = {f"callback.{name}": callback for name, callback in self._live.callbacks.by_name.items()}
        for label, thing in ({f"self.{name}": value for name, value in vars(trial).items()} | callbacks).items():
            if id(thing) in self._seen:
                continue
            self._seen.add(id(thing))
            if has_state_dict(thing) and not self._is_a_plain_callback(thing):
                kinds = {kind_named(label), kind_named(type(thing).__name__)} - {None, Kind.SNAPSHOT}
                is_a_module = isinstance(thing, torch.nn.Module)
                if self._has_own_weights(thing) if is_a_module else kinds or hasattr(thing, "param_groups"):
                    yield label, thing
            elif self._has_own_weights(thing):
                yield label, _Attributes(trial, [label.removeprefix("self.")])
            elif names := [name for name, value in _attributes(thing).items() if self._has_own_weights(value)]:
                numbers = [name for name, value in _attributes(thing).items() if type(value) in (int, bool)]
                self._seen.update(id(getattr(thing, name)) for name in names)
                yield label, _Attributes(thing, names + numbers)

    def _is_a_plain_callback(self, thing: object) -> bool:
        is_a_callback = any(thing is callback for callback in self._live.callbacks.by_name.values())
        return is_a_callback and not overrides(thing, PyTorchCallback, "state_dict")

    def _has_own_weights(self, thing: Any) -> bool:
        """Return whether this is a module, or a dict or list of tensors, with a tensor that nothing wrapped has."""
        if isinstance(thing, torch.nn.Module):
            # A module with only buffers is most likely a loss, with the class weights of this trial's data.
            is_an_average = kind_named(type(thing).__name__) is Kind.AVERAGE
            tensors = [*thing.parameters(), *(thing.buffers() if is_an_average else ())]
        else:
            tensors = _items(thing) if type(thing) in _CONTAINERS else []
        if not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
            return False
        return any(id(tensor) not in self._seen and memory_of(tensor) not in self._memory for tensor in tensors)


def _attributes(thing: object) -> dict[str, Any]:
    return {} if inspect.ismodule(thing) or inspect.isclass(thing) else getattr(thing, "__dict__", {})


def _items(value: Any) -> list[Any]:
    if type(value) not in _CONTAINERS:
        return [value]
    return list(value.values() if isinstance(value, dict) else value)
