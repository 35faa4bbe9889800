"""Notes the signals that a trial's script catches, since one that exits with 0 on SIGTERM has not completed.

Python imports this as it starts, because this folder is on a trial's path.
"""

import importlib.machinery
import importlib.util
import os
import signal
import sys


def _note_signals() -> None:
    # The variable is taken out, since the script may itself signal the processes that it starts.
    if path := os.environ.pop("HARNESS_SIGNALS_FILE", None):
        signal.set_wakeup_fd(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600))
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


def _run_the_one_that_this_hides() -> None:
    others = [entry for entry in sys.path if entry != os.path.dirname(__file__)]  # noqa: PTH120 (pathlib is slow to import)
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    _note_signals()
    _run_the_one_that_this_hides()
