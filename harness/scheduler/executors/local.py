"""Runs attempts as processes on this machine. They outlive a scheduler, and the next one adopts them."""

import contextlib
import os
import signal
import subprocess

import psutil

from harness.attempt.events import Ended
from harness.attempt.exits import describe_exit
from harness.attempt.folder import ATTEMPT_VARIABLE, AttemptFolder
from harness.locks import holder_of, is_held, sign, try_lock
from harness.scheduler.executors.exit import Exit


class LocalExecutor:
    def __init__(self) -> None:
        self._children: dict[AttemptFolder, subprocess.Popen[bytes]] = {}
        self._seen_alive: set[AttemptFolder] = set()

    def start(self, folder: AttemptFolder, python: str, environment: dict[str, str]) -> None:
        # Locked first and then inherited, so there is no moment when a live worker looks dead.
        lock = try_lock(folder.lock)
        assert lock is not None, "attempts are numbered, so the folder is new"
        try:
            with folder.log.open("ab") as log:
                self._children[folder] = subprocess.Popen(
                    [python, "-P", "-m", "harness.runtime.worker", str(folder.path), str(lock)],
                    cwd=folder.path,
                    env=environment | {ATTEMPT_VARIABLE: str(folder.path)},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[lock],
                    start_new_session=True,
                )
            sign(lock, self._children[folder].pid)
        finally:
            os.close(lock)

    def is_alive(self, folder: AttemptFolder) -> bool:
        child = self._children.get(folder)
        alive = is_held(folder.lock) if child is None else child.poll() is None
        if alive or child is not None:
            self._seen_alive.add(folder)
        return alive

    def kill(self, folder: AttemptFolder) -> None:
        if self.is_alive(folder) and (pid := holder_of(folder.lock)):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)

    def clean_up(self, folder: AttemptFolder) -> Exit:
        """End whatever a dead worker left running, such as loader workers."""
        child = self._children.pop(folder, None)
        was_witnessed = folder in self._seen_alive
        self._seen_alive.discard(folder)
        session = holder_of(folder.lock)
        for pid in psutil.pids() if session else ():
            with contextlib.suppress(OSError, psutil.Error):
                # Unless the worker was there a moment ago, its id may be a stranger's by now.
                if os.getsid(pid) == session and (was_witnessed or _belongs_to(pid, folder)):
                    os.kill(pid, signal.SIGKILL)
        return Exit(silent_ending(None if child is None else child.returncode, was_witnessed))


def silent_ending(code: int | None, was_witnessed: bool) -> Ended:
    """`code` is negative for a signal, and None for an adopted worker, whose code only its parent saw."""
    if not was_witnessed:  # it was gone before this scheduler began, as after a reboot
        return Ended("paused", "The worker and the scheduler both went down, which spends no restart.")
    if code is None:
        return Ended("failed", "The worker died without saying why.")
    if -code in (signal.SIGTERM, signal.SIGINT):
        return Ended("paused", "The worker was asked to stop while it was starting, which spends no restart.")
    return Ended("failed", describe_exit("The worker", code))


def _belongs_to(pid: int, folder: AttemptFolder) -> bool:
    return psutil.Process(pid).environ().get(ATTEMPT_VARIABLE) == str(folder.path)
