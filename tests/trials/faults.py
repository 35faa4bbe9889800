"""Trials that bring trouble on their own saves. The system calls stay real; they are only counted or delayed."""

import os
import resource
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import psutil
import torch
from noisy import Noisy, first_time, note, wait_for_a_checkpoint
from torch import nn

from harness.checkpoint.write.writer import CheckpointWriter
from harness.system import memory


def before_each_call(action):
    """Run `action(name)` before every write, fsync and rename of a background save."""

    def watched(name, call):
        def wrapper(*args, **kwargs):
            if threading.current_thread().name.startswith("checkpoint-writer"):
                action(name)
            return call(*args, **kwargs)

        return wrapper

    for name in ("write", "fsync", "rename"):
        setattr(os, name, watched(name, getattr(os, name)))


def wait_until(condition):
    while not condition():
        time.sleep(0.01)


def main_thread_waits_for_the_writer():
    """Return whether the main thread is blocked until the background save ends."""
    stack = [frame.f_code for frame, _ in traceback.walk_stack(sys._current_frames()[threading.main_thread().ident])]
    return stack[0] is threading.Condition.wait.__code__ and CheckpointWriter.wait.__code__ in stack


class KilledInSaves(Noisy):
    """Attempt n dies at the nth call of the save at batch 4, until that save gets through."""

    def build_model(self):
        return nn.Linear(3, 1)

    def on_call(self, name):
        if self.armed:
            self.calls += 1
            if first_time(f"call-{self.calls}"):
                note("killed", name)
                os.kill(os.getpid(), signal.SIGKILL)

    def after_optimizer(self):
        self.armed, self.calls = False, 0
        note("start", self.context.get_initial_batch())
        if self.plan.get("kill") and self.context.get_initial_batch() == 2:
            before_each_call(self.on_call)
            self.armed = True

    def follow_plan(self, batches):
        super().follow_plan(batches)
        while batches == 5 and self.armed:
            time.sleep(0.01)


class SlowWriter(Noisy):
    """The save at batch 4 is held up until batch 7 is trained and two signals have come."""

    def after_optimizer(self):
        self.may_write = threading.Event()
        if self.context.get_initial_batch() == 0:
            before_each_call(lambda name: self.may_write.wait())

    def follow_plan(self, batches):
        if batches == 7:
            os.kill(os.getpid(), signal.SIGTERM)
            handler, self.was_signalled = signal.getsignal(signal.SIGINT), False

            def handle_and_tell(*arguments):
                handler(*arguments)
                self.was_signalled = True

            signal.signal(signal.SIGINT, handle_and_tell)
            threading.Thread(target=self.second_signal).start()

    def second_signal(self):
        wait_until(main_thread_waits_for_the_writer)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        wait_until(lambda: self.was_signalled and main_thread_waits_for_the_writer())
        note("while held", (Path(os.environ["ATTEMPT_ONE"]) / "events.jsonl").read_text())
        self.may_write.set()


class DiskFills(Noisy):
    def follow_plan(self, batches):
        if batches == 6 and self.plan.get("fills"):
            wait_for_a_checkpoint()
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


class ShortOfMemory(Noisy):
    def after_optimizer(self):
        memory._SHARE_OF_FREE_MEMORY = 0


class SignalsItsGroup(Noisy):
    """As a shutdown does, which reaches the loader's workers too."""

    def follow_plan(self, batches):
        if batches == 2 and self.plan.get("signal") and first_time("signal"):
            for process in (psutil.Process(), *psutil.Process().children()):
                os.system(f"kill -TERM {process.pid}")


def stay_busy(mark):
    mark.touch()
    time.sleep(3600)


class UsesPool(Noisy):
    def after_optimizer(self):
        pool = torch.multiprocessing.Pool(1)
        pool.apply_async(stay_busy, [Path("busy")])
        wait_until(Path("busy").exists)
        pool.terminate()
