"""Warns of state that a trial holds and a checkpoint would not."""

import contextlib
import inspect
import itertools
import logging
from collections import deque
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

from harness.checkpoint.state.names import named_parameters
from harness.training.callbacks import overrides
from harness.training.data.fingerprint import fingerprint
from harness.training.data.loaders import Loaders
from harness.training.live_trial import LiveTrial
from trial_api import LRScheduler, PyTorchCallback
from trial_api._runtime import GENERATORS, has_state_dict, is_stateful, parameters_of, torch_internals

_log = logging.getLogger("harness")
_ITEMS_SEARCHED = 16
_OBJECTS_SEARCHED = 2000


class UnsavedStateWarner:
    def __init__(self, live: LiveTrial, loaders: Loaders) -> None:
        self._live = live
        self._loaders = loaders
        self._warned: set[str] = set()
        self._first_seen: dict[str, str] = {}
        self._built_with = set(named_parameters(live.run.models, []))

    def check(self) -> None:
        saved = self._saved_ids()
        self._check_trial(saved)
        self._check_data(saved)
        if changed := set(named_parameters(self._live.run.models, [])) ^ self._built_with:
            message = f"The model's parameters are not those that __init__ built ({min(changed)}). A resume will fail."
            self._warn_once("built", message)

    def _check_trial(self, saved: set[int]) -> None:
        live = self._live
        for label, thing in _reachable(live.trial, depth=2, stop_at=saved):
            name = label.split(".")[1].partition("[")[0]
            if _is_unsaved(thing, saved):
                self._warn(label, thing, f'Wrap it in __init__: context.wrap_state("{name}", ...).')
            elif isinstance(thing, torch.Tensor) and label.count(".") == 1 and self._has_changed(label, thing):
                self._warn(label, thing, "It changes during training, so make it a buffer of a wrapped model.")
        for callback in live.callbacks.by_name.values():
            if not overrides(callback, PyTorchCallback, "state_dict"):
                for label, thing in _reachable(callback, depth=2, stop_at=saved):
                    if _is_unsaved(thing, saved):
                        self._warn(label, thing, "Save it in the callback's state_dict.")

    def _check_data(self, saved: set[int]) -> None:
        loaders = self._loaders
        if has_state_dict(loaders.indexed_dataset) and loaders.fetches_in_workers:
            self._warn("The training dataset", loaders.indexed_dataset, "Its state lies in workers; use num_workers=0.")
        for owner in (loaders.indexed_dataset, loaders.collate_fn):
            if has_state_dict(owner):
                continue
            for label, thing in _reachable(owner, depth=5, stop_at=saved):
                if isinstance(thing, GENERATORS):
                    self._warn(label, thing, "Draw from the global generators, which are seeded for each batch.")

    @contextlib.contextmanager
    def watching_dataset(self) -> Iterator[None]:
        """Warn if `on_training_epoch_start` changes the dataset, since a resume in mid-epoch does not repeat it."""
        dataset = self._loaders.indexed_dataset
        if has_state_dict(dataset) or not self._live.callbacks.any_overrides("on_training_epoch_start"):
            yield
            return
        before = _settings(dataset)
        yield
        for label, value in _settings(dataset).items():
            if before.get(label) != value and id(dataset) not in self._saved_ids():
                self._warn(label, value, "An epoch hook sets it, so set it in on_training_start as well.")

    def _has_changed(self, label: str, tensor: torch.Tensor) -> bool:
        now = fingerprint(tensor)
        return self._first_seen.setdefault(label, now) != now

    def _warn(self, label: str, thing: Any, fix: str) -> None:
        self._warn_once(label, f"{label} ({type(thing).__name__}) is not saved, so a resume would reset it. {fix}")

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            _log.warning("%s", message)

    def _saved_ids(self) -> set[int]:
        live, run = self._live, self._live.run
        saved = [*run.saved_objects(), *live.callbacks.by_name.values()]
        saved += [*self._loaders.stream.owned(), torch.default_generator]
        if self._loaders.dataset_is_saved:
            saved.append(self._loaders.indexed_dataset)
        # What a saved object holds is taken to be in its state, as a SequentialLR's schedulers are.
        saved += [inner for thing in saved if is_stateful(thing) for _, inner in _children(thing)]
        saved += [tensor for thing in saved if isinstance(thing, torch.nn.Module) for tensor in _tensors_of(thing)]
        saved += parameters_of(*run.optimizers)
        saved += [value for optimizer in run.optimizers for group in optimizer.param_groups for value in group.values()]
        return {id(thing) for thing in (*saved, live.trial, live.context)}


def _children(owner: object) -> Iterator[tuple[str, Any]]:
    if inspect.ismodule(owner) or inspect.isclass(owner) or inspect.isroutine(owner):
        return
    for name, value in getattr(owner, "__dict__", {}).items():
        yield name, value
        if type(value) in (list, tuple, dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{name}[{key!r}]", item) for key, item in itertools.islice(items, _ITEMS_SEARCHED))


def _reachable(root: object, depth: int, stop_at: Container[int]) -> Iterator[tuple[str, Any]]:
    """Yield the attributes of `root` and theirs in turn, nearest first, without entering stateful objects."""
    pending = deque([(type(root).__name__, root, depth)])
    for _ in range(_OBJECTS_SEARCHED):
        if not pending:
            return
        path, owner, levels = pending.popleft()
        for name, thing in _children(owner):
            if id(thing) not in stop_at:
                yield f"{path}.{name}", thing
                if levels > 1 and hasattr(thing, "__dict__") and not is_stateful(thing):
                    pending.append((f"{path}.{name}", thing, levels - 1))


def _settings(dataset: object) -> dict[str, Any]:
    return {label: thing for label, thing in _reachable(dataset, 3, ()) if isinstance(thing, int | float | str)}


def _tensors_of(module: torch.nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(), *module.buffers()]


def _is_unsaved(thing: Any, saved: set[int]) -> bool:
    if isinstance(thing, LRScheduler):
        return id(thing._scheduler) not in saved
    if isinstance(thing, torch.nn.Module):
        # A loss's class weights and the like are constants.
        is_loss = isinstance(thing, torch_internals.Loss) and not list(thing.parameters())
        return not is_loss and any(id(tensor) not in saved for tensor in _tensors_of(thing))
    if isinstance(thing, GradScaler):
        return thing.is_enabled()
    return is_stateful(thing)
