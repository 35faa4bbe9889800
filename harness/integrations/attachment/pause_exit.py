"""Ends a script that is to pause, and with it the rest of its command."""

import contextlib
import signal
import sys
import threading
import time
from typing import NoReturn

from harness.protocol.attempt_folder import AttemptFolder, Mark
from harness.protocol.supervision.exits import PAUSED_EXIT

_PATIENCE_SECONDS = 5
_POLL_SECONDS = 0.01


class _Pause(SystemExit):
    """If a bare `except:` swallows this, it is raised again at the next line, which would go on as if trained."""

    def __del__(self) -> None:
        frame = sys._getframe().f_back
        if frame is None or threading.current_thread() is not threading.main_thread():
            return
        is_pythons = str(frame.f_globals.get("__name__")).partition(".")[0] in sys.stdlib_module_names
        if threading.main_thread().is_alive() and not is_pythons:  # Otherwise the process is exiting already.
            frame.f_trace = _raise_a_pause
            sys.settrace(lambda *_: None)


def _raise_a_pause(*_: object) -> NoReturn:
    raise _Pause(PAUSED_EXIT)


def exit_for_a_pause(folder: AttemptFolder, node: int) -> NoReturn:
    """Exit once the worker has signalled the command. A shell would otherwise go on to publish the unfinished model."""
    with contextlib.suppress(ValueError):  # Only the main thread may set a handler.
        signal.signal(signal.SIGTERM, lambda *_: None)  # The script's own clean-up is still to run.
    folder.mark(Mark.LEAVES)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not folder.was_done(f"{Mark.TERMINATED} {node}") and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    raise _Pause(PAUSED_EXIT)
