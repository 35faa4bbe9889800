"""Starts the home's one scheduler when there is work and none is running."""

import contextlib
import os
import subprocess
import sys
import time

import psutil

from harness.errors import HarnessError
from harness.executors.registry import EXECUTORS
from harness.locks import holder_of, is_held, try_lock
from harness.store.store import Store

_EXIT_SECONDS = 3
_CATCHING_UP_SECONDS = 10


class Daemon:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._child: subprocess.Popen[bytes] | None = None

    def ensure_running(self) -> None:
        home = self._store.home
        # A scheduler that was killed is replaced. One that failed would only fail again.
        if self._child is not None and (self._child.poll() or 0) > 0:
            last_line = home.scheduler_log.read_text(errors="replace").strip().rpartition("\n")[2]
            last_line = last_line or f"it could write no message, so the disk of {home.root} may be full."
            raise HarnessError(f"The scheduler failed: {last_line}\nSee {home.scheduler_log}. Any command restarts it.")
        if self._store.was_migrated:
            self._wait_for_an_earlier_releases_scheduler()
        if not self._store.has_work() or (lock := try_lock(home.scheduler_lock)) is None:
            return
        try:
            home.caught_up_mark.unlink(missing_ok=True)
            with home.scheduler_log.open("ab") as log:
                self._child = subprocess.Popen(
                    [sys.executable, "-P", "-m", "harness.scheduler", str(home.root), str(lock)],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    cwd=home.root,
                    pass_fds=[lock],
                    start_new_session=True,
                )
        finally:
            os.close(lock)

    def _wait_for_an_earlier_releases_scheduler(self) -> None:
        """Wait for the old scheduler to exit, which it does on reading the migrated database. Its workers go on."""
        self._store.was_migrated, deadline = False, time.monotonic() + _CATCHING_UP_SECONDS
        while is_held(self._store.home.scheduler_lock) and time.monotonic() < deadline:
            time.sleep(0.02)

    def wait_until_caught_up(self) -> None:
        """Wait for a new scheduler to learn what batch jobs did without one, so that a command shows where they are."""
        store, deadline = self._store, time.monotonic() + _CATCHING_UP_SECONDS
        if self._child and any(EXECUTORS[each.launch.executor].runs_jobs for each in store.busy_experiments()):
            while self._child.poll() is None and not store.home.caught_up_mark.exists() and time.monotonic() < deadline:
                time.sleep(0.02)

    def wait_until_gone_if_idle(self) -> None:
        """Wait for an idle scheduler to exit, so that a command which saw the last work end leaves no process."""
        pid = holder_of(self._store.home.scheduler_lock)
        deadline = time.monotonic() + _EXIT_SECONDS
        while pid and _is_scheduler(pid) and not self._store.has_work() and time.monotonic() < deadline:
            time.sleep(0.01)
        if self._child is not None and not self._store.has_work():
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(_EXIT_SECONDS)


def _is_scheduler(pid: int) -> bool:
    try:
        return "harness.scheduler" in psutil.Process(pid).cmdline()
    except psutil.Error:
        return False
