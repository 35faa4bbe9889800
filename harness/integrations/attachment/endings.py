"""Tells the worker why an attached script has failed."""

import dataclasses
import functools
import sys
from types import TracebackType

from harness.errors import HarnessError
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.supervision.exits import ExitWatch
from harness.ranks import RankInfo
from harness.training.reporting.failures import ending_for


class _ErrorHook:
    """Python keeps this for good, so it must hold nothing of the script's, whose models could then never be freed."""

    def __init__(self, folder: AttemptFolder) -> None:
        self._folder = folder
        self._show, self._exit_watch = sys.excepthook, ExitWatch()
        self.steps: int | None = None  # how far training has come

    def __call__(self, kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        ending = dataclasses.replace(ending_for(error, self.steps, self._exit_watch), traceback="")
        if type(error) is HarnessError:  # It says what to change in the script or the config.
            ending = dataclasses.replace(ending, outcome="broken")
        if isinstance(error, Exception):
            self._folder.rank(RankInfo.from_environment().rank).write_ending(ending)
        if not isinstance(error, HarnessError):
            self._show(kind, error, frames)


@functools.cache
def record_uncaught_errors(folder: AttemptFolder) -> _ErrorHook:
    """Have an exception that ends the script become the attempt's outcome. Our own errors need no traceback."""
    sys.excepthook = hook = _ErrorHook(folder)
    return hook
