"""Autocast and loss scaling."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

from trial_api._apex.base import ApexAmp
from trial_api._errors import TrialError
from trial_api._optimizers import parameters_of

_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_NULL_CONTEXT = contextlib.nullcontext()
_NOT_WITH_APEX = "configure_apex_amp cannot be combined with runtime.precision, use_amp() or wrap_scaler(). Keep one."


class _AutocastForward:
    # A class, not a closure, so that a deep copy of the module calls the copy's weights.
    def __init__(self, forward: Callable[..., Any], device_type: str, dtype: torch.dtype) -> None:
        self.__wrapped__ = forward
        self._device_type = device_type
        self._dtype = dtype

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(self._device_type, self._dtype):
            return self.__wrapped__(*args, **kwargs)


class Precision:
    def __init__(self, name: str, device: torch.device) -> None:
        self.scaler: GradScaler | None = None
        self.scales_automatically = False  # false when the trial drives its own scaler
        self.autocasts_models = False
        self.apex: ApexAmp | None = None
        self._device_type = device.type
        self._dtype = _DTYPES[name]
        self._has_scaled = False
        self._stepping = False
        self._stepped: set[int] = set()  # the ids of the optimizers that have stepped in this batch
        if self._dtype is torch.float16:
            self._start_scaling()

    @property
    def is_plain(self) -> bool:
        return self._dtype is None and self.apex is None and not self.scales_automatically

    def check_apex_is_alone(self) -> None:
        if self.apex is not None:
            raise TrialError("configure_apex_amp was called twice. Call it once, with lists of models and optimizers.")
        if self._dtype is not None or self.autocasts_models or (self.scaler is not None and self.scaler.is_enabled()):
            raise TrialError(_NOT_WITH_APEX)

    def use_apex(self, apex: ApexAmp) -> None:
        self.apex, self._dtype = apex, apex.autocast_dtype

    def use_amp(self) -> None:
        if self.apex is not None:
            raise TrialError(_NOT_WITH_APEX)
        if self.scaler is not None and not self.scales_automatically:
            raise TrialError("use_amp() brings its own scaler. Remove either it or wrap_scaler().")
        self.autocasts_models = True
        if self.scaler is None and self._dtype is not torch.bfloat16:
            self._start_scaling()

    def use_own_scaler(self, scaler: GradScaler) -> None:
        if self.autocasts_models or (self.scaler is not None and not self.scales_automatically):
            raise TrialError("A trial has one scaler. Call wrap_scaler() once, and not with use_amp().")
        self.scaler, self.scales_automatically = scaler, False

    def _start_scaling(self) -> None:
        self.scaler, self.scales_automatically = GradScaler(self._device_type), True

    def autocast_forward(self, module: torch.nn.Module) -> None:
        if not isinstance(module.forward, _AutocastForward):
            module.forward = _AutocastForward(module.forward, self._device_type, self._dtype or torch.float16)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """Wrap a whole batch in the autocast that `runtime.precision` asks for."""
        if self._dtype is None:
            return _NULL_CONTEXT
        # Cached casts would go stale when an optimizer steps in mid-batch, as a GAN's does.
        return torch.autocast(self._device_type, self._dtype, cache_enabled=False)

    def without_autocast(self) -> contextlib.AbstractContextManager[Any]:
        return _NULL_CONTEXT if self._dtype is None else torch.autocast(self._device_type, enabled=False)

    def scaling(self, loss: torch.Tensor) -> contextlib.AbstractContextManager[torch.Tensor]:
        """Wrap a backward pass, and yield the loss at which it is to begin."""
        if self.apex is not None:
            return self.apex.scaling(loss)
        if self.scaler is None or not self.scales_automatically:
            return contextlib.nullcontext(loss)
        self._has_scaled = True
        return contextlib.nullcontext(self.scaler.scale(loss))

    def step(self, optimizer: torch.optim.Optimizer, clip: Callable[[], object] | None, scaler: Any) -> None:
        """Unscale the gradients unless the trial drives its own scaler, then clip and step."""
        if self.apex is not None:
            self.apex.step(optimizer, clip)
            return
        if self.scaler is None or not self.scales_automatically:
            if clip is not None:
                clip()
            if scaler is None:
                optimizer.step()
            else:
                scaler.step(optimizer)
            return
        if all(parameter.grad is None for parameter in parameters_of(optimizer)):
            return  # the scaler refuses an optimizer that has nothing to do
        if not self._has_scaled:
            raise TrialError("In fp16 the loss has to be scaled. Call context.backward(loss), not loss.backward().")
        if id(optimizer) in self._stepped:
            raise TrialError(
                "Automatic fp16 scaling allows each optimizer one step in a batch. "
                "Use bf16, or drive a scaler yourself with wrap_scaler."
            )
        if clip is not None:
            self.scaler.unscale_(optimizer)
            clip()
        self._stepping = True
        self.scaler.step(optimizer)
        self._stepping = False
        self._stepped.add(id(optimizer))

    def refuse_direct_step(self, *_: Any) -> None:
        """Refuse, as a pre-step hook, a step that bypasses the scaler: it would apply scaled gradients."""
        if self.scales_automatically and not self._stepping:
            raise TrialError(
                "optimizer.step() was called directly while the loss is scaled for fp16. "
                "Use context.backward(loss) and context.step_optimizer(optimizer)."
            )

    def finish_batch(self) -> None:
        if self.apex is not None:
            self.apex.finish_batch()
        if self._stepped and self.scaler is not None:
            self.scaler.update()
            self._stepped.clear()
