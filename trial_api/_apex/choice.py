"""Checks the arguments of `configure_apex_amp`, and chooses its implementation."""

import logging
from typing import Any

import torch

from trial_api._apex.on_apex import ApexOnApex, installed_amp
from trial_api._apex.on_torch import ApexOnTorch
from trial_api._apex.options import ApexOptions
from trial_api._errors import TrialError
from trial_api._run import Run

_log = logging.getLogger("trial_api")


def configure_apex(run: Run, models: Any, optimizers: Any, options: ApexOptions) -> None:
    run.check_can_wrap("configure_apex_amp")
    run.precision.check_apex_is_alone()
    models = _check_wrapped(models, run.models, "model")
    optimizers = _check_wrapped(optimizers, run.optimizers, "optimizer")
    if options.cast_model_type not in (None, torch.float32):
        _check_can_be_cast(models, run.optimizers, options.opt_level)
    amp = installed_amp() if run.backend.device.type == "cuda" else None
    # Apex hides earlier gradients during a backward pass, and fills the masters' after it. Neither would be averaged.
    is_simple = run.backend.name == "ddp" and run.aggregation_frequency == 1 and not options.has_master_weights
    if amp is not None and (is_simple or run.backend.distributed.size == 1):
        run.precision.use_apex(ApexOnApex(amp, options, models, optimizers))
        return
    reason = "is not available" if amp is None else "cannot share out these gradients"
    _log.info("apex.amp %s, so opt_level %s runs on torch's own mixed precision.", reason, options.opt_level)
    run.precision.use_apex(ApexOnTorch(options, models, run.optimizers, run.backend))  # scaling affects all optimizers


def _check_can_be_cast(models: list[Any], optimizers: list[Any], opt_level: str) -> None:
    weights = [weight for model in models for weight in model.parameters()]
    is_zero = any(type(optimizer).__name__ == "ZeroRedundancyOptimizer" for optimizer in optimizers)
    if is_zero or any(hasattr(weight, "to_local") for weight in weights):
        raise TrialError(
            f"opt_level {opt_level} cannot cast weights that FSDP or a ZeroRedundancyOptimizer has divided. "
            "Choose O1, or runtime.backend zero."
        )
    if any(map(torch.nn.parameter.is_lazy, weights)):
        raise TrialError(f"opt_level {opt_level} cannot cast lazy layers. Call the model once before it.")


def _check_wrapped(given: Any, wrapped: list[Any], kind: str) -> list[Any]:
    things = list(given) if isinstance(given, list | tuple) else [given]
    for thing in things:
        if not any(thing is each for each in wrapped):
            raise TrialError(
                f"configure_apex_amp was given a {type(thing).__name__} that is no wrapped {kind}. "
                f"Call wrap_{kind} first."
            )
    return things
