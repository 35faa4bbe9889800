"""Starts the home's one scheduler when there is work and none is running, under a keeper that outlives it."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Mapping

import psutil

from harness.errors import HarnessError
from harness.store.home import Home
from harness.store.store import Store
from harness.system.locks import holder_of, is_held, try_lock

_EXIT_SECONDS = 3
_CATCHING_UP_SECONDS = 10
# The keeper starts the scheduler again whenever a signal ends it, unless a hundred in a row have died at once. A
# scheduler whose keeper has died starts a new pair. The module's name is in a variable, so that killing every process
# with that name spares the keeper.
_KEEPER = """
short_lives=0
until began=$(command -p date +%s); (exec "$1" -P -m "$HARNESS_SCHEDULER" "$2" "$3" "$4" $$ 2>&1); do
    code=$?
    [ $code -gt 128 ] || exit $code
    short_lives=$(( $(command -p date +%s) - began < 3 ? short_lives + 1 : 0 ))
    [ $short_lives -lt 100 ] || { echo "Signal $((code - 128)) ends it at every start."; exit $code; }
    command -p sleep 0.2
done
"""


def can_import(python: str, module: str, variables: Mapping[str, str] = os.environ) -> bool:
    """Return whether that Python is still there, and has that module of ours."""
    with contextlib.suppress(OSError):
        probe = [python, "-P", "-c", f"import {module}"]
        return subprocess.run(probe, env=variables, capture_output=True, check=False).returncode == 0
    return False


def start_scheduler(home: Home, python: str) -> "subprocess.Popen[bytes] | None":
    """Return the keeper, which exits as its last scheduler does, or None if the home has a scheduler."""
    if (lock := try_lock(home.scheduler_lock)) is None:
        return None
    try:
        home.caught_up_mark.unlink(missing_ok=True)
        with home.scheduler_log.open("ab") as log:
            return subprocess.Popen(
                [
                    "/bin/sh",
                    "-c",
                    _KEEPER,
                    "harness-keeper",
                    python,
                    str(home.root),
                    str(lock),
                    str(os.fstat(lock).st_ino),
                ],
                env=os.environ | {"HARNESS_SCHEDULER": "harness.scheduler"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.DEVNULL,  # It would get only the shell's word of each kill.
                cwd="/",
                pass_fds=[lock],
                start_new_session=True,
            )
    finally:
        os.close(lock)


class Daemon:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._child: subprocess.Popen[bytes] | None = None

    def ensure_running(self) -> None:
        home = self._store.home
        # A scheduler that has failed would only fail again.
        if self._child is not None and (self._child.poll() or 0) > 0:
            last_line = home.scheduler_log.read_text(errors="replace").strip().rpartition("\n")[2]
            last_line = last_line or f"it could write no message, so the disk of {home.root} may be full."
            raise HarnessError(f"The scheduler failed: {last_line}\nSee {home.scheduler_log}. Any command restarts it.")
        if self._store.was_migrated:
            self._wait_for_an_earlier_releases_scheduler()
        if self._store.has_work():
            self._child = start_scheduler(home, sys.executable) or self._child

    def _wait_for_an_earlier_releases_scheduler(self) -> None:
        """Wait for the old scheduler to exit, which it does on reading the migrated database. Its workers go on."""
        self._store.was_migrated, deadline = False, time.monotonic() + _CATCHING_UP_SECONDS
        while is_held(self._store.home.scheduler_lock) and time.monotonic() < deadline:
            time.sleep(0.02)

    def wait_until_caught_up(self) -> None:
        """Wait for a new scheduler to learn what batch jobs did without one, so that a command shows where they are."""
        if self._child is None:
            return
        from harness.executors.registry import EXECUTORS  # A late import keeps the commands that start none quick.

        store, deadline = self._store, time.monotonic() + _CATCHING_UP_SECONDS
        if any(EXECUTORS[each.launch.executor].runs_jobs for each in store.busy_experiments()):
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


def has_a_scheduler(home: Home) -> bool:
    """Ask the process table first, since testing the lock takes it for a moment."""
    pid = holder_of(home.scheduler_lock)
    return bool(pid and _is_scheduler(pid)) or is_held(home.scheduler_lock)


def _is_scheduler(pid: int) -> bool:
    try:
        return "harness.scheduler" in psutil.Process(pid).cmdline()
    except psutil.Error:
        return False
