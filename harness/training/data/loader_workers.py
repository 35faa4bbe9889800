"""A loader's worker processes: their seeds, their start and their end."""

import multiprocessing
import signal
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from harness.seeds import derive_seed
from trial_api._runtime import torch_internals

iterate_keeping_workers = DataLoader.__iter__


def worker_seeds(seed: int, pass_index: int, persistent: bool) -> torch.Generator:
    """Return a generator for the workers' seeds, so that starting a pass does not draw from training's."""
    return torch.Generator().manual_seed(derive_seed(seed, "workers", 0 if persistent else pass_index))


@dataclass(frozen=True)
class WorkerInit:
    """A `worker_init_fn` that keeps the worker alive through a pause, and then calls the trial's own."""

    trial_init: Callable[[int], None] | None

    def __call__(self, worker_id: int) -> None:
        # A shutdown signals every process at once, and the trial needs its batches until it has saved.
        # Use a handler, because programs that the worker starts would inherit SIG_IGN.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
            signal.siginterrupt(number, False)
        if self.trial_init is not None:
            self.trial_init(worker_id)


def start_workers_for_each_pass() -> None:
    """Have every loader that no stream reads start new workers for each pass, since a resume could not keep the old."""

    def iterate(loader: DataLoader[Any]) -> Any:
        torch_internals.persistent_iterator.replace(loader, None)  # It may have made one before this was called.
        own_init, loader.worker_init_fn = loader.worker_init_fn, WorkerInit(loader.worker_init_fn)
        try:
            return iterate_keeping_workers(loader)
        finally:
            loader.worker_init_fn = own_init
            torch_internals.persistent_iterator.replace(loader, None)

    setattr(DataLoader, "__iter__", iterate)  # noqa: B010 (to the type checker, a method cannot be assigned)


def end_leftover_workers() -> None:
    """Kill the loaders' workers. At exit Python would send them SIGTERM, which they ignore, and wait for ever."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler would raise on their deaths
    for child in multiprocessing.active_children():
        if child.daemon:
            child.kill()
