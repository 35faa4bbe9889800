"""Prepares each Python process of a trial's command. Python imports this as it starts, since it is on a trial's path.

It notes the signals that the script catches, since one that exits with 0 on SIGTERM has not completed, and has
`harness.integrations.imports` called for the libraries that the harness attaches to.
"""

import importlib.machinery
import importlib.util
import os
import signal
import sys

TYPE_CHECKING = False  # every script would pay for the import of typing
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_LAUNCHERS = ("determined.launch.", "torchrun", "torch.distributed.", "accelerate", "deepspeed")


class _NotingHandler:
    """A signal handler that adds the signal's number to a file, and then calls the script's own handler."""

    def __init__(self, handler: "Callable[[int, Any], object]", path: str, pid: int) -> None:
        self.handler, self._path, self._pid = handler, path, pid

    def __call__(self, number: int, frame: object) -> None:
        if os.getpid() == self._pid:  # a script may end its own forks with a signal
            with open(self._path, "ab") as file:  # noqa: PTH123
                file.write(bytes([number]))
        self.handler(number, frame)


def _note_signals(path: str) -> None:
    """Wrap every handler of SIGINT and SIGTERM, and hide the wrappers from code that compares handlers."""
    set_handler, get_handler, pid = signal.signal, signal.getsignal, os.getpid()

    def unwrapped(handler: "Any") -> "Any":
        return handler.handler if isinstance(handler, _NotingHandler) else handler

    def set_noting_handler(signalnum: int, handler: "Any") -> "Any":
        if signalnum in (signal.SIGINT, signal.SIGTERM) and callable(handler):
            handler = _NotingHandler(handler, path, pid)
        return unwrapped(set_handler(signalnum, handler))

    signal.signal = set_noting_handler
    signal.getsignal = lambda signalnum: unwrapped(get_handler(signalnum))
    set_noting_handler(signal.SIGINT, get_handler(signal.SIGINT))


def _is_a_launcher() -> bool:
    program = next((word for word in sys.orig_argv[1:] if not word.startswith("-")), "")
    return program.rpartition("/")[2].startswith(_LAUNCHERS) and not program.endswith(".py")


def _signals_file() -> str | None:
    """Return the file to note signals in, or None in a process that the command itself may end with a signal."""
    path = os.environ.get("HARNESS_SIGNALS_FILE") if _is_a_launcher() else os.environ.pop("HARNESS_SIGNALS_FILE", None)
    is_in_the_background = signal.getsignal(signal.SIGINT) is signal.SIG_IGN  # as a shell starts `command &`
    return None if is_in_the_background else path


def _watch_imports() -> None:
    if importlib.util.find_spec("harness") is not None:
        importlib.import_module("harness.integrations.imports").watch(_is_a_launcher())
    elif os.environ.get("HARNESS_SEED"):
        print(
            f"harness: {sys.executable} lacks trial-harness, so no trainer that it runs is attached.", file=sys.stderr
        )


def _run_shadowed_sitecustomize() -> None:
    others = [entry for entry in sys.path if entry != os.path.dirname(__file__)]  # noqa: PTH120 (pathlib is slow to import)
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def prepare() -> None:
    if signals_file := _signals_file():
        _note_signals(signals_file)
    if os.environ.get("HARNESS_ATTACH"):
        _watch_imports()


if __name__ == "sitecustomize":
    prepare()
    _run_shadowed_sitecustomize()
