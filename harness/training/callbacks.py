"""Runs a trial's callbacks in order."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

from trial_api import PyTorchCallback, TrialError

# Determined called these too, until 0.21.
_OLDER_NAMES = {"on_validation_start": "on_validation_step_start", "on_validation_end": "on_validation_step_end"}


def overrides(thing: object, base: type, method: str) -> bool:
    bound = getattr(thing, method)
    return getattr(bound, "__func__", bound) is not getattr(base, method)


class Callbacks:
    def __init__(self, built: Any) -> None:
        if not (isinstance(built, Mapping) and all(isinstance(c, PyTorchCallback) for c in built.values())):
            raise TrialError(f"build_callbacks returned {built!r}. Return a dict from name to PyTorchCallback.")
        self.by_name: dict[str, PyTorchCallback] = dict(built)

    def any_overrides(self, *hooks: str) -> bool:
        return any(overrides(c, PyTorchCallback, hook) for c in self.by_name.values() for hook in hooks)

    def call(self, hook: str, *args: Any, **kwargs: Any) -> None:
        for callback in self.by_name.values():
            if older := getattr(callback, _OLDER_NAMES.get(hook, ""), None):
                older(*args, **kwargs)
            getattr(callback, hook)(*args, **kwargs)

    def epoch_start(self, epoch_idx: int) -> None:
        for callback in self.by_name.values():
            hook: Any = callback.on_training_epoch_start
            arguments = [epoch_idx] if inspect.signature(hook).parameters else []  # old trials take none
            hook(*arguments)

    def checkpoint_written(self, folder: str) -> None:
        for callback in self.by_name.values():
            callback.on_checkpoint_end(folder)
            callback.on_checkpoint_write_end(folder)

    def shut_down(self) -> None:
        with contextlib.ExitStack() as stack:  # last first, and one that raises does not stop the rest
            for callback in self.by_name.values():
                stack.callback(callback.on_trial_shutdown)
