"""What a loader's worker processes do before they fetch anything."""

import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class WorkerInit:
    """A `worker_init_fn` that keeps the worker alive through a pause, and then calls the trial's own."""

    trials_own: Callable[[int], None] | None

    def __call__(self, worker_id: int) -> None:
        # A shutdown signals every process at once. The trial needs its batches until it has saved.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        if hasattr(signal, "sigwaitinfo"):
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            threading.Thread(target=_obey_only, args=(os.getppid(),), daemon=True).start()
        if self.trials_own is not None:
            self.trials_own(worker_id)


def _obey_only(parent: int) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
        pass
    os._exit(0)
