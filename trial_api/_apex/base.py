"""The base of both implementations of Apex's opt levels, and the state that they share with torch's scaler."""

import abc
import contextlib
from collections.abc import Callable
from typing import Any

import torch

from trial_api._apex.masters import Masters
from trial_api._apex.options import ApexOptions
from trial_api._optimizers import has_step_hooks, parameters_of
from trial_api._torch_internals import step_pre_hooks

GROWTH_INTERVAL = 2000
AmpState = dict[str, dict[str, Any]]  # as `apex.amp.state_dict()` gives it


def as_scaler_state(amp_state: AmpState) -> dict[str, Any]:
    """Return the first loss's scale as a `GradScaler` state. The scaler ignores `amp_state`, which keeps all scales."""
    first = amp_state["loss_scaler0"]
    return {
        "scale": float(first["loss_scale"]),
        "growth_factor": 2.0,
        "backoff_factor": 0.5,
        "growth_interval": GROWTH_INTERVAL,
        "_growth_tracker": int(first["unskipped"]),
        "amp_state": amp_state,
    }


class ApexAmp(abc.ABC):
    autocast_dtype: torch.dtype | None = None

    def __init__(self, options: ApexOptions, optimizers: list[torch.optim.Optimizer]) -> None:
        self._options = options
        self._optimizers = optimizers
        self._passes = 0
        self._is_stepping = False
        self._masters: dict[torch.optim.Optimizer, Masters] = {}
        self._overflowed: set[int] = set()  # the optimizers whose next step is to be skipped
        for optimizer in filter(has_step_hooks, optimizers):  # the trial may step an optimizer directly
            handle = optimizer.register_step_pre_hook(self._before_direct_step)
            step_pre_hooks(optimizer).move_to_end(handle.id, last=False)  # ZeRO's hook hides other ranks' parameters
            optimizer.register_step_post_hook(lambda stepped, *_: self._after_step(stepped))

    def _before_direct_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not self._is_stepping:
            self._before_step(optimizer)

    def step(self, optimizer: torch.optim.Optimizer, clip: Callable[[], object] | None) -> None:
        if self._before_step(optimizer) and clip is not None:
            clip()
        self._is_stepping = True
        optimizer.step()
        self._is_stepping = False
        if not has_step_hooks(optimizer):
            self._after_step(optimizer)

    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer in self._masters:
            self._masters[optimizer].after_step()

    @abc.abstractmethod
    def _scaling(self, loss: torch.Tensor, loss_id: int) -> contextlib.AbstractContextManager[torch.Tensor]:
        """Yield the scaled loss, and unscale the gradients on exit."""

    @abc.abstractmethod
    def _amp_state(self) -> AmpState: ...

    @abc.abstractmethod
    def _load_amp_state(self, state: AmpState) -> None: ...

    def scaling(self, loss: torch.Tensor) -> contextlib.AbstractContextManager[torch.Tensor]:
        """Wrap a backward pass. A batch's backward passes take the losses' scales in turn."""
        for masters in self._masters.values():
            masters.before_backward()
        self._passes += 1
        return self._scaling(loss, (self._passes - 1) % self._options.num_losses)

    def finish_batch(self) -> None:
        self._passes = 0

    def _before_step(self, optimizer: torch.optim.Optimizer) -> bool:
        """Return whether the step counts. After an overflow, drop the gradients so that the step changes nothing."""
        if optimizer in self._masters:
            self._masters[optimizer].before_step()
        index = self._optimizers.index(optimizer) if optimizer in self._optimizers else None
        if index not in self._overflowed:
            return True
        self._overflowed.remove(index)
        for parameter in parameters_of(optimizer):
            parameter.grad = None
        return False

    def state_dict(self) -> dict[str, Any]:
        if self._options.static_scale is not None:  # a static scale has no state, like a disabled scaler
            return {}
        return as_scaler_state(self._amp_state()) | {"overflowed": sorted(self._overflowed)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not state:
            return
        first = {"loss_scale": state["scale"], "unskipped": state["_growth_tracker"] % GROWTH_INTERVAL}
        self._load_amp_state({key: state.get("amp_state", {}).get(key, first) for key in self._amp_state()})
        self._overflowed = set(state.get("overflowed", ()))
