"""Opens pdb in a trial that `harness trial replay --pdb` reruns."""

import bdb
import pdb
import sys
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any

from harness.errors import HarnessError
from harness.protocol.spec import AttemptSpec


class Debugger:
    """Stops the rank that has the terminal in a replay with `--pdb`. In any other rank or attempt it does nothing."""

    def __init__(self, spec: AttemptSpec, rank: int) -> None:
        replay = spec.replay if spec.replay and spec.replay.debugs and spec.replay.rank == rank else None
        self._is_on = replay is not None
        self.batch_idx = replay.debug_at if replay else None

    def step_into(self, function: Callable[..., Any], **arguments: Any) -> Any:
        """Call the function, and stop at its first line."""
        if (result := pdb.runcall(function, **arguments)) is None:  # The user has quit.
            raise bdb.BdbQuit
        return result

    def examine(self, _: object, error: BaseException | None, frames: TracebackType | None) -> None:
        """Stop where the trial's exception was raised. This is an exit handler, and has to run before any clean-up."""
        if self._is_on and isinstance(error, Exception) and not isinstance(error, bdb.BdbQuit | HarnessError):
            self._is_on = False
            sys.stderr.writelines(traceback.format_exception_only(error))
            pdb.post_mortem(frames)
