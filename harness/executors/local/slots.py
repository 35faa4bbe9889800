"""Finds this machine's slots: its GPUs, or else its cores."""

import os
import subprocess
from pathlib import Path

from harness.errors import InputError
from harness.executors.base import MOST_SLOTS, requested_slot_count
from harness.policy.slots import MOST_RANKS_PER_CORE


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def slots_for(slots_per_trial: int) -> list[str]:
    """Return the machine's slots, or raise InputError if they are too few for one trial."""
    gpus, cores = _visible_gpus(), core_count()
    default = len(gpus) or max(cores, min(slots_per_trial, MOST_RANKS_PER_CORE * cores))
    count = requested_slot_count() or min(default, MOST_SLOTS)
    asked = f"resources.slots_per_trial is {slots_per_trial}"
    if gpus and slots_per_trial > len(gpus):
        raise InputError(
            f"{asked}, and each rank needs a GPU of its own, of which there are {len(gpus)}. "
            "Lower it, or set CUDA_VISIBLE_DEVICES= to train on the CPU."
        )
    if slots_per_trial > count:
        raise InputError(f"{asked}, and there are only {count} slots. Lower it, or raise HARNESS_SLOTS.")
    return [f"gpu/{i // len(gpus)}/{gpus[i % len(gpus)]}" if gpus else f"cpu/{i}" for i in range(count)]


def _visible_gpus() -> list[str]:
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30, check=False).stdout
        count = sum(line.startswith("GPU ") for line in listing.splitlines())
    except (OSError, subprocess.TimeoutExpired):
        count = len(list(Path("/dev").glob("nvidia[0-9]*")))
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None or not count:
        return [str(index) for index in range(count)]
    return [device for device in map(str.strip, chosen.split(",")) if device not in ("", "-1")]
