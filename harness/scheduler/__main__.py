"""The scheduler's process: `python -m harness.scheduler HOME LOCK_DESCRIPTOR`."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NoReturn

import harness
from harness.executors.local.executor import LocalExecutor
from harness.garbage import collect_rarely
from harness.locks import sign, try_lock
from harness.scheduler.loop import Scheduler
from harness.store.home import Home
from harness.store.store import Store

_SECONDS_FOR_AN_UPGRADE = 600


def serve(home: Home, lock: int | None) -> None:
    store, installed = Store(home), _installation()
    while lock is not None:
        sign(lock, os.getpid())
        with contextlib.closing(LocalExecutor()) as executor:
            Scheduler(store, executor).run_until_idle(must_leave=lambda: _installation() != installed)
        if _installation() != installed:
            store.close()
            _become_the_new_release(home, lock)
        os.close(lock)
        # A command that added work a moment ago found the lock held, and started no scheduler.
        lock = try_lock(home.scheduler_lock) if store.has_work() else None
    store.close()


def _installation() -> int | None:
    """Return a stamp that changes when the package is upgraded, after which its workers may not suit this process."""
    with contextlib.suppress(FileNotFoundError):
        return Path(harness.__file__).stat().st_mtime_ns
    return None


def _become_the_new_release(home: Home, lock: int) -> NoReturn:
    """Start again once the upgrade is complete, keeping the lock. The workers go on, and are adopted."""
    deadline = time.monotonic() + _SECONDS_FOR_AN_UPGRADE
    probe = [sys.executable, "-P", "-c", "import harness.scheduler.loop"]
    while subprocess.run(probe, capture_output=True, check=False).returncode and time.monotonic() < deadline:
        time.sleep(1)
    os.set_inheritable(lock, True)
    os.execv(sys.executable, [sys.executable, "-P", "-m", "harness.scheduler", str(home.root), str(lock)])


if __name__ == "__main__":
    collect_rarely()
    serve(Home(Path(sys.argv[1])), int(sys.argv[2]))
