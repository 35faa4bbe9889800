"""Tells what its process is like, and leaves work for that process's end."""

import atexit
import gzip
import importlib
import io
import os
import threading
import time
from pathlib import Path

import psutil
import torch
from noisy import Noisy

LEFT_OPEN = []


class Starts(Noisy):
    def before_model(self):
        name = f"trial-{self.context.get_trial_id()}"
        is_warm = "harness.executors.local.warm_process" in psutil.Process().cmdline()
        facts = is_warm, os.getppid(), torch.backends.cpu.get_cpu_capability(), hasattr(torch, "was_patched")
        Path(f"{name}.facts").write_text(repr(facts))
        torch.was_patched = True
        for module in self.plan.get("imports", ()):
            importlib.import_module(module)
        LEFT_OPEN.extend([open(f"{name}.txt", "w"), gzip.open(f"{name}.gz", "wt")])  # noqa: SIM115, PTH123
        for file in LEFT_OPEN:
            file.write("unflushed")
        LEFT_OPEN.append(io.BufferedWriter(gzip.open(f"{name}.buffered", "wb")))  # noqa: SIM115
        LEFT_OPEN[-1].write(b"unflushed")
        threading.Thread(target=os.fdopen(os.pipe()[0], "rb").read, daemon=True).start()  # which never returns
        atexit.register(Path(f"{name}.atexit").touch)
        threading.Thread(target=_outlast, args=[Path(f"{name}.thread")]).start()
        if self.plan.get("lingers"):
            threading.Thread(target=threading.Event().wait).start()


def _outlast(mark):
    threading.main_thread().join()
    time.sleep(0.1)
    mark.touch()
