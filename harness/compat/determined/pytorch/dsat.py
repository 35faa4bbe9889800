"""What Determined's examples call of DeepSpeed's autotuner even when they do not tune."""

import contextlib

from .. import _absent

__getattr__ = _absent.in_module(__name__)


def dsat_reporting_context(
    core_context: object, op: object = None, steps_completed: int | None = None
) -> contextlib.AbstractContextManager[None]:
    """Do nothing, as Determined does in an experiment that is no search of the autotuner's."""
    return contextlib.nullcontext()
