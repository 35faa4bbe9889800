"""Warns of state that a trial holds and a checkpoint would not."""

import itertools
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

from harness.runtime.callbacks import overrides
from harness.runtime.data.loaders import Loaders
from harness.runtime.live_trial import LiveTrial
from trial_api import LRScheduler, PyTorchCallback
from trial_api._stateful import has_state_dict, is_stateful

_log = logging.getLogger("harness")
_ITEMS_SEARCHED = 64


class UnwrappedStateWarner:
    def __init__(self, live: LiveTrial, loaders: Loaders) -> None:
        self._live = live
        self._loaders = loaders
        self._warned: set[str] = set()

    def check(self) -> None:
        saved = self._saved_ids()
        for label, thing, fix in self._candidates():
            if label not in self._warned and _is_unsaved(thing, saved):
                self._warned.add(label)
                _log.warning("%s (%s) is not saved, so a resume would reset it. %s", label, type(thing).__name__, fix)

    def _candidates(self) -> Iterator[tuple[str, Any, str]]:
        for label, thing in _attributes(self._live.trial):
            name = label.partition(".")[2].partition("[")[0]
            yield label, thing, f'Wrap it in __init__: context.wrap_state("{name}", ...).'
        for callback in self._live.callbacks.by_name.values():
            if not overrides(callback, PyTorchCallback, "state_dict"):
                for label, thing in _attributes(callback):
                    yield label, thing, "Save it in the callback's state_dict."
        dataset = self._loaders.training_dataset
        if not any(dataset is thing for thing in self._loaders.stream.owned()) and not has_state_dict(dataset):
            for label, thing in _attributes(dataset):
                if not has_state_dict(thing):
                    yield label, thing, "Draw from the global generators, which are seeded for each batch."

    def _saved_ids(self) -> set[int]:
        run = self._live.run
        saved: list[Any] = [*run.models, *run.optimizers, *run.objects.values(), run.precision.scaler]
        saved += [*self._live.callbacks.by_name.values(), *(w.reducer for w in run.reducers)]
        saved += [*self._loaders.stream.owned(), torch.default_generator]
        saved += [p for optimizer in run.optimizers for group in optimizer.param_groups for p in group["params"]]
        saved += [wrapper._scheduler for wrapper in run.lr_schedulers]
        # What a saved object holds is taken to be in its state, as a SequentialLR's schedulers are.
        saved += [inner for thing in saved if is_stateful(thing) for _, inner in _attributes(thing)]
        saved += [t for thing in saved if isinstance(thing, torch.nn.Module) for t in _tensors_of(thing)]
        return {id(thing) for thing in saved}


def _attributes(owner: object) -> Iterator[tuple[str, Any]]:
    for name, value in getattr(owner, "__dict__", {}).items():
        label = f"{type(owner).__name__}.{name}"
        yield label, value
        if type(value) in (list, tuple, dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{label}[{key!r}]", item) for key, item in itertools.islice(items, _ITEMS_SEARCHED))


def _tensors_of(module: torch.nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(), *module.buffers()]


def _is_unsaved(thing: Any, saved: set[int]) -> bool:
    if isinstance(thing, LRScheduler):
        thing = thing._scheduler
    if id(thing) in saved:
        return False
    if isinstance(thing, torch.nn.Module):
        # A loss's class weights and the like are constants.
        is_loss = isinstance(thing, torch.nn.modules.loss._Loss) and not list(thing.parameters())
        return not is_loss and any(id(tensor) not in saved for tensor in _tensors_of(thing))
    if isinstance(thing, GradScaler):
        return thing.is_enabled()
    return is_stateful(thing)
