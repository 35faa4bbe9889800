"""The scheduler's process: `python -m harness.scheduler HOME LOCK_DESCRIPTOR LOCK_INODE KEEPERS_PID`."""

import contextlib
import os
import sys
import time
from pathlib import Path

import harness
from harness.executors.local.executor import LocalExecutor
from harness.scheduler.daemon import can_import, start_scheduler
from harness.scheduler.loop import Scheduler
from harness.scheduler.notifications import Notifier
from harness.scheduler.outages import is_the_homes_trouble
from harness.store.home import Home
from harness.store.store import Store
from harness.system.disks import outage_of
from harness.system.garbage import collect_rarely
from harness.system.locks import sign, try_lock, unlock

_SECONDS_FOR_AN_UPGRADE = 600
_SECONDS_FOR_AN_ABSENT_HOME = 24 * 3600
_SECONDS_FOR_A_MOVED_HOME = 600
_SECONDS_BETWEEN_TRIES = 1


class Process:
    """Runs one `Scheduler` after another while there is work, and hands over to a new process when it has to."""

    def __init__(self, home: Home, first_lock: int, inode: int, keeper: int) -> None:
        self._home = home
        self._first_lock = first_lock  # It stays open, and so tells whether the home was deleted or moved.
        self._inode = inode
        self._keeper = keeper
        self._installed = _installation()
        self._pythons = [sys.executable]

    def serve(self) -> None:
        with contextlib.suppress(OSError):  # The keeper has a copy. The lock is taken anew, to end with this process.
            unlock(self._home.scheduler_lock, self._first_lock)
        while self._wait_until_the_home_is_there():
            try:
                if self._must_hand_over():
                    return self._hand_over()
                if not self._schedule():
                    return None
            except Exception as error:
                if not is_the_homes_trouble(error, self._home):
                    raise
                time.sleep(_SECONDS_BETWEEN_TRIES)
        return None

    def _schedule(self) -> bool:
        """Schedule unless another process does, and return whether work is left."""
        if (lock := try_lock(self._home.scheduler_lock)) is None:
            return False
        with contextlib.ExitStack() as locked:
            locked.callback(os.close, lock)
            with contextlib.closing(Store(self._home)) as store:
                self._schedule_through_outages(store, lock)
                self._pythons = [sys.executable, *(each.launch.python for each in store.busy_experiments())]
                locked.close()
                return store.has_work()  # A command that added some a moment ago found the lock held.

    def _schedule_through_outages(self, store: Store, lock: int) -> None:
        """After a write has failed, a new `Scheduler` begins from what the store holds, and adopts the workers."""
        notifier = Notifier(store)
        while not self._must_hand_over():
            try:
                sign(lock, os.getpid())
                with contextlib.closing(LocalExecutor()) as executor:
                    return Scheduler(store, executor, notifier=notifier).run_until_idle(self._must_hand_over)
            except Exception as error:
                if not is_the_homes_trouble(error, self._home) or self._was_deleted():
                    raise
                if cause := outage_of(self._home.root):
                    for experiment in store.busy_experiments():
                        notifier.tell_of_waiting(experiment, cause)
                if self._is_absent():  # The lock has to go, since the home may have been moved.
                    raise
            time.sleep(_SECONDS_BETWEEN_TRIES)
        return None

    def _must_hand_over(self) -> bool:
        """Return whether the keeper has died, or the package was upgraded so that its workers may not suit us."""
        return os.getppid() != self._keeper or _installation() != self._installed

    def _hand_over(self) -> None:
        """Start a scheduler in the first of the Pythons that can run one, once any upgrade is complete."""
        deadline = time.monotonic() + _SECONDS_FOR_AN_UPGRADE
        while time.monotonic() < deadline and not self._was_deleted():
            for python in dict.fromkeys(self._pythons):
                if _installation() == self._installed or can_import(python, "harness.scheduler.loop"):
                    start_scheduler(self._home, python)
                    return
            time.sleep(_SECONDS_BETWEEN_TRIES)

    def _is_absent(self) -> bool:
        """Return whether the home is away. A command may have made a new one in its place, which does not count."""
        try:
            return self._home.scheduler_lock.stat().st_ino != self._inode
        except OSError:
            return True

    def _was_deleted(self) -> bool:
        with contextlib.suppress(OSError):
            return os.fstat(self._first_lock).st_nlink == 0 and self._is_absent()
        return False

    def _wait_until_the_home_is_there(self) -> bool:
        began = time.monotonic()
        while self._is_absent():
            was_moved = os.path.exists(os.path.realpath(f"/proc/self/fd/{self._first_lock}"))  # noqa: PTH110
            patience = _SECONDS_FOR_A_MOVED_HOME if was_moved else _SECONDS_FOR_AN_ABSENT_HOME
            if self._was_deleted() or time.monotonic() - began > patience:
                return False
            time.sleep(_SECONDS_BETWEEN_TRIES)
        return True


def _installation() -> int | None:
    """Return a stamp that changes when the package is upgraded, and None once it or its Python is deleted."""
    with contextlib.suppress(FileNotFoundError):
        Path(sys.executable).stat()
        return Path(harness.__file__).stat().st_mtime_ns
    return None


if __name__ == "__main__":
    collect_rarely()
    Process(Home(Path(sys.argv[1])), *map(int, sys.argv[2:])).serve()
