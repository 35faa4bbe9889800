"""Notes the signals that a trial's script catches, since one that exits with 0 on SIGTERM has not completed.

Python imports this as it starts, because this folder is on a trial's path.
"""

import importlib.machinery
import importlib.util
import os
import signal
import sys

_LAUNCHERS = ("determined.launch.", "torchrun", "torch.distributed.", "accelerate", "deepspeed")


def _note_signals() -> None:
    """Leave out the processes that a command may itself end with a signal once its work is done."""
    program = next((word for word in sys.orig_argv[1:] if not word.startswith("-")), "")
    is_a_launcher = program.rpartition("/")[2].startswith(_LAUNCHERS) and not program.endswith(".py")
    path = os.environ.get("HARNESS_SIGNALS_FILE") if is_a_launcher else os.environ.pop("HARNESS_SIGNALS_FILE", None)
    is_in_the_background = signal.getsignal(signal.SIGINT) is signal.SIG_IGN  # as a shell starts `command &`
    if path and not is_in_the_background:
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
