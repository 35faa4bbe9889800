"""The scheduler's process: `python -m harness.scheduler HOME LOCK_DESCRIPTOR`."""

import contextlib
import os
import sys
from pathlib import Path

from harness.executors.local.executor import LocalExecutor
from harness.garbage import collect_rarely
from harness.locks import sign, try_lock
from harness.scheduler.loop import Scheduler
from harness.store.home import Home
from harness.store.store import Store


def serve(home: Home, lock: int | None) -> None:
    store = Store(home)
    while lock is not None:
        sign(lock, os.getpid())
        with contextlib.closing(LocalExecutor()) as executor:
            Scheduler(store, executor).run_until_idle()
        os.close(lock)
        # A command that added work a moment ago found the lock held, and started no scheduler.
        lock = try_lock(home.scheduler_lock) if store.has_work() else None
    store.close()


if __name__ == "__main__":
    collect_rarely()
    serve(Home(Path(sys.argv[1])), int(sys.argv[2]))
