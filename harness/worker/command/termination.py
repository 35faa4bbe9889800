"""Sends SIGTERM to a command that has been asked to pause and does not look for that request itself."""

import contextlib
from pathlib import Path

import psutil

_SHELLS = {"sh", "dash", "bash", "zsh", "ksh", "busybox"}


class Termination:
    """Signals the command's processes from the top down, so that each program ends its own workers in its own way.

    A process is signalled once no program above it is left that might pass the signal on.
    """

    def __init__(self, pid: int) -> None:
        self._ancestors: dict[psutil.Process, list[psutil.Process]] = {}  # without those that pass no signal on
        self._signalled: set[psutil.Process] = set()
        with contextlib.suppress(psutil.Error):
            self._list(psutil.Process(pid), [])

    def _list(self, process: psutil.Process, ancestors: list[psutil.Process]) -> None:
        with contextlib.suppress(psutil.Error):
            if process.name() != "tee":  # It ends with its input, and the script still prints as it saves.
                self._ancestors[process] = ancestors
            for child in process.children():
                self._list(child, ancestors if _keeps_signals_to_itself(process) else [*ancestors, process])

    def advance(self) -> bool:
        """Signal the processes whose turn it is, and return whether any that was signalled is still running."""
        for process, ancestors in self._ancestors.items():
            if process not in self._signalled and not any(map(_is_running, ancestors)):
                self._signalled.add(process)
                with contextlib.suppress(psutil.Error):
                    process.terminate()
        return any(map(_is_running, self._signalled))


def _keeps_signals_to_itself(process: psutil.Process) -> bool:
    is_our_launcher = any(word.startswith("determined.launch.") for word in process.cmdline()[:3])
    return is_our_launcher or Path(process.exe()).name in _SHELLS


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
