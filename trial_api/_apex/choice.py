"""Checks what `configure_apex_amp` was given, and chooses what runs it."""

import logging
from typing import Any

from trial_api._apex.on_apex import ApexOnApex, installed_amp
from trial_api._apex.on_torch import ApexOnTorch
from trial_api._apex.options import ApexOptions
from trial_api._errors import TrialError
from trial_api._run import Run

_log = logging.getLogger("trial_api")


def configure_apex(run: Run, models: Any, optimizers: Any, options: ApexOptions) -> None:
    run.check_can_wrap("configure_apex_amp")
    run.precision.check_apex_is_alone()
    models, optimizers = _wrapped(models, run.models, "model"), _wrapped(optimizers, run.optimizers, "optimizer")
    is_sharded = any(hasattr(parameter, "to_local") for model in models for parameter in model.parameters())
    if is_sharded and options.opt_level in ("O2", "O3"):
        raise TrialError(
            f"opt_level {options.opt_level} casts the weights, which FSDP has sharded. "
            "Choose O1, or runtime.backend zero."
        )
    amp = installed_amp() if run.backend.device.type == "cuda" else None
    # Apex hides earlier gradients during a backward pass, so those would never be averaged.
    accumulates = run.aggregation_frequency > 1 or run.backend.name in ("zero", "fsdp")
    if amp is not None and not (accumulates and run.backend.distributed.size > 1):
        run.precision.use_apex(ApexOnApex(amp, options, models, optimizers))
        return
    reason = "is not available" if amp is None else "cannot share out these gradients"
    _log.info("apex.amp %s, so opt_level %s runs on torch's own mixed precision.", reason, options.opt_level)
    run.precision.use_apex(ApexOnTorch(options, models, run.optimizers, run.backend))  # the scale reaches them all


def _wrapped(given: Any, wrapped: list[Any], kind: str) -> list[Any]:
    things = list(given) if isinstance(given, list | tuple) else [given]
    for thing in things:
        if not any(thing is each for each in wrapped):
            raise TrialError(
                f"configure_apex_amp was given a {type(thing).__name__} that is no wrapped {kind}. "
                f"Call wrap_{kind} first."
            )
    return things
