"""Workers forked from one process for all tests. The product's warm process would last for only one home."""

import multiprocessing.connection
import os
import sys

from harness.executors.base import Exit
from harness.executors.local.executor import silent_ending

_context = multiprocessing.get_context("forkserver")
_PRELOADED = [
    __name__,  # or each worker would import it, and pytest with it
    "harness.worker.class_runner",
    "torch._dynamo",
    "torch.utils.tensorboard",
    "torch.profiler._cupti_monitor",
    "torch.distributed.checkpoint",
    "harness.training.backends.fsdp",
]


def preload(*more):
    _context.set_forkserver_preload([*_PRELOADED, *more, "tests.support.ready_to_fork"])


def _work(folder, environment):
    from harness.worker.entry import work

    os.setsid()
    os.environ.clear()
    os.environ.update(environment, HARNESS_ATTEMPT=str(folder.path))
    sys.path[:0] = environment["PYTHONPATH"].split(os.pathsep)
    multiprocessing.set_start_method("fork", force=True)
    with folder.log.open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)
    work(folder)


class WarmExecutor:
    def __init__(self):
        self._workers = {}

    def start(self, folder, python, environment, needs_torch):
        self._workers[folder] = _context.Process(target=_work, args=(folder, environment))
        self._workers[folder].start()

    def is_alive(self, folder):
        return folder in self._workers and self._workers[folder].is_alive()

    def kill(self, folder):
        self._workers[folder].kill()  # its ranks die with it

    def clean_up(self, folder):
        if folder not in self._workers:
            return Exit(silent_ending(None, was_witnessed=False))
        worker = self._workers.pop(folder)
        worker.join()
        return Exit(silent_ending(worker.exitcode, was_witnessed=True))

    def wait(self, seconds):
        multiprocessing.connection.wait([worker.sentinel for worker in self._workers.values()], seconds)

    def close(self):
        for folder in list(self._workers):
            self.kill(folder)
            self.clean_up(folder)
