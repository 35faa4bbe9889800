"""Samples what a worker's processes use. It is done from outside them, so that it works for any command."""

import contextlib
import socket
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from harness.executors.devices.meter import GpuMeter
from harness.protocol.side_files.usage import append, gap_after

_MOST_OF_A_CORE = 1 / 400  # With many processes or much memory a sample is costly, and then they come less often.


def note_place(file: Path, gpus: Sequence[str], host: str | None = None) -> None:
    """Begin the file with where the worker runs, which is known even if that ends before its first sample."""
    append(file, host=host or socket.gethostname(), devices=[f"GPU {gpu}" for gpu in gpus])


def sample_in_the_background(file: Path, pid: int, gpus: Sequence[str]) -> None:
    """Sample until that process ends. A thread does it, since a GPU's driver may take any time to answer."""
    with contextlib.suppress(psutil.Error):
        arguments = file, psutil.Process(pid), gpus
        threading.Thread(target=_sample_until_the_end, args=arguments, name="usage", daemon=True).start()


def _sample_until_the_end(file: Path, root: psutil.Process, gpus: Sequence[str]) -> None:
    with contextlib.closing(GpuMeter(gpus)) as meter, contextlib.suppress(psutil.Error):
        if meter.models:
            append(file, devices=[f"GPU {gpu} ({model})" for gpu, model in zip(gpus, meter.models, strict=True)])
        began, cost = time.monotonic() - max(time.time() - root.create_time(), 0), 0.0
        while True:
            time.sleep(gap := max(gap_after(time.monotonic() - began), cost / _MOST_OF_A_CORE))
            busy_before = time.thread_time()
            cpu_seconds, memory = _of_the_tree(root)
            percent, gpu_memory = meter.read()
            if not root.is_running() or root.status() == psutil.STATUS_ZOMBIE:
                return
            use = {"cpu_seconds": cpu_seconds, "memory": memory, "gpu_percent": percent, "gpu_memory": gpu_memory}
            append(file, age=time.monotonic() - began, gap=gap, **use)
            cost = time.thread_time() - busy_before


def _of_the_tree(root: psutil.Process) -> tuple[float, int]:
    """Return the processor time so far, and the memory. Pages that forks share count once."""
    seconds, memory = 0.0, 0
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.Error):  # It has just ended, and its time goes to its parent's count.
            times = process.cpu_times()
            seconds += times.user + times.system + times.children_user + times.children_system
            memory += getattr(found := process.memory_full_info(), "pss", found.rss)
    return seconds, memory
