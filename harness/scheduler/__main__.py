"""The scheduler's process: `python -m harness.scheduler HOME LOCK_DESCRIPTOR KEEPERS_PID`."""

import contextlib
import fcntl
import os
import sqlite3
import sys
import time
from pathlib import Path

import harness
from harness.disks import MARKER, outage_of
from harness.executors.local.executor import LocalExecutor
from harness.garbage import collect_rarely
from harness.locks import sign, try_lock
from harness.scheduler.daemon import can_import, start_scheduler
from harness.scheduler.loop import Scheduler
from harness.scheduler.notifications import Notifier
from harness.scheduler.outages import is_the_homes_trouble
from harness.store.home import Home
from harness.store.store import Store

_SECONDS_FOR_AN_UPGRADE = 600
_SECONDS_FOR_AN_ABSENT_HOME = 24 * 3600
_SECONDS_BETWEEN_TRIES = 1


class Process:
    """Runs one `Scheduler` after another while there is work, and hands over to a new process when it has to."""

    def __init__(self, home: Home, keeper: int) -> None:
        self._home = home
        self._keeper = keeper
        self._installed = _installation()
        self._folder = os.open(home.root, os.O_RDONLY)  # It follows the home if that is moved.
        self._identity = self._read_identity()

    def serve(self) -> None:
        lock = try_lock(self._home.scheduler_lock)
        if lock is None:
            return
        with contextlib.closing(self._open_store()) as store:
            notifier = Notifier(store)
            while lock is not None:
                is_there = self._schedule(store, notifier, lock)
                os.close(lock)
                if not is_there or self._must_hand_over():
                    break
                # A command that added work a moment ago found the lock held, and started no scheduler.
                lock = try_lock(self._home.scheduler_lock) if store.has_work() else None
            else:
                return
            pythons = [sys.executable, *(each.launch.python for each in store.busy_experiments() if is_there)]
        if is_there or self._wait_for_the_home():
            self._hand_over(pythons)

    def _open_store(self) -> Store:
        while True:
            try:
                return Store(self._home)
            except (sqlite3.OperationalError, OSError) as error:
                if self._is_absent() or not is_the_homes_trouble(error, self._home):
                    raise
                time.sleep(_SECONDS_BETWEEN_TRIES)

    def _schedule(self, store: Store, notifier: Notifier, lock: int) -> bool:
        """Schedule until there is no work or this process must leave. Return False if the home has gone away.

        After a write has failed, a new `Scheduler` begins from what the store holds, and adopts the workers.
        """
        while not self._must_hand_over():
            try:
                sign(lock, os.getpid())
                with contextlib.closing(LocalExecutor()) as executor:
                    Scheduler(store, executor, notifier=notifier).run_until_idle(self._must_hand_over)
                break
            except Exception as error:
                if not is_the_homes_trouble(error, self._home):
                    raise
            if (cause := outage_of(self._home.root)) and self._read_identity() == self._identity:
                with contextlib.suppress(sqlite3.Error):
                    for experiment in store.busy_experiments():
                        notifier.tell_of_waiting(experiment, cause)
            if self._is_absent():
                return False
            time.sleep(_SECONDS_BETWEEN_TRIES)
        return True

    def _must_hand_over(self) -> bool:
        """Return whether the keeper has died, or the package was upgraded so that its workers may not suit us."""
        return os.getppid() != self._keeper or _installation() != self._installed

    def _is_absent(self) -> bool:
        return not os.path.exists(self._home.root / MARKER)  # noqa: PTH110 (Path's raises if the disk does not answer)

    def _read_identity(self) -> bytes | None:
        """Return the identity of the folder that this process began in. It changes once that is used elsewhere."""
        try:
            with open(self._home.identity_file.name, "rb", opener=self._open_in_the_folder) as file:
                return file.read()
        except FileNotFoundError:
            return None

    def _open_in_the_folder(self, name: str, flags: int) -> int:
        return os.open(name, flags, dir_fd=self._folder)

    def _wait_for_the_home(self) -> bool:
        """Return whether the home has come back. One that was deleted, or is in use elsewhere, never will."""
        deadline = time.monotonic() + _SECONDS_FOR_AN_ABSENT_HOME
        while self._is_absent():
            with contextlib.suppress(OSError):  # The disk does not answer.
                if time.monotonic() > deadline or self._read_identity() != self._identity:
                    return False
            time.sleep(_SECONDS_BETWEEN_TRIES)
        return True

    def _hand_over(self, pythons: list[str]) -> None:
        """Start a scheduler in the first of the Pythons that can run one, once any upgrade is complete."""
        deadline = time.monotonic() + _SECONDS_FOR_AN_UPGRADE
        while (python := next(filter(_can_schedule, dict.fromkeys(pythons)), None)) is None:
            if time.monotonic() > deadline:
                return
            time.sleep(_SECONDS_BETWEEN_TRIES)
        start_scheduler(self._home, python)


def _installation() -> int | None:
    """Return a stamp that changes when the package is upgraded, and None once it or its Python is deleted."""
    with contextlib.suppress(FileNotFoundError):
        Path(sys.executable).stat()
        return Path(harness.__file__).stat().st_mtime_ns
    return None


def _can_schedule(python: str) -> bool:
    return can_import(python, "harness.scheduler.loop")


if __name__ == "__main__":
    collect_rarely()
    # The keeper has a copy of this descriptor. The lock is taken anew, so that it ends with this process.
    fcntl.flock(int(sys.argv[2]), fcntl.LOCK_UN)
    Process(Home(Path(sys.argv[1])), keeper=int(sys.argv[3])).serve()
