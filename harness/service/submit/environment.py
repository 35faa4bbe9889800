"""What a trial takes over from the command that submitted it: its Python, its environment and its slots."""

import dataclasses
import os
import socket
import subprocess
import sys
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import xxhash

from harness.config.experiment import ExperimentConfig
from harness.errors import InputError
from harness.executors.slurm.allocation import Allocation
from harness.executors.slurm.commands import Slurm, outside_any_job
from harness.executors.slurm.sbatch import Submitter
from harness.service.submit.dependency_check import check_libraries
from harness.store.home import Home
from harness.store.network_fs import is_shared, mark_as_shared

# An experiment that has ended keeps only these, which decide what it imports and the order of its sets.
KEPT_VARIABLES = ("PYTHONPATH", "PYTHONHASHSEED")
_MOST_SLOTS = 4096
_MOST_RANKS_PER_CORE = 4  # enough to try a cluster's config on a laptop, and too few for a typo to exhaust it


@dataclass(frozen=True)
class Launch:
    python: str
    environment: dict[str, str]
    slots: list[str]  # "cpu/3", or "gpu/0/<device>" where the number tells apart slots on one device
    cores: int
    is_on_slurm: bool = False  # where there are no slots, unless it has an allocation
    allocation: str | None = None  # the run of the user's own job that it has
    request: str | None = None  # the job and command line that `harness run` was given there
    host: str | None = None  # of its slots, if other machines use the home too

    @classmethod
    def from_this_process(cls, config: ExperimentConfig, allocation: Allocation | None = None) -> Self:
        """Raises InputError if such a trial could never start here."""
        check_libraries(config)
        if allocation is not None or config.runtime.executor == "slurm":
            mark_as_shared(Home.open().root)
        if allocation is not None:
            slots, cores = allocation.slots(config.resources.slots_per_trial, _slot_count(0) or None)
            request = f"{allocation.job_id} {xxhash.xxh3_64_hexdigest(os.fsencode(repr([Path.cwd(), sys.argv[1:]])))}"
            return cls(sys.executable, outside_any_job(_own_environment()), slots, cores, True, allocation.run, request)
        if config.runtime.executor == "slurm":
            Submitter(Slurm(os.environ)).check(config)
            cores_per_task = config.slurm.option("--cpus-per-task", "-c") or ""
            cores = int(cores_per_task) if cores_per_task.isdecimal() else 1
            return cls(sys.executable, outside_any_job(_own_environment()), [], cores, is_on_slurm=True)
        slots_per_trial = config.resources.slots_per_trial
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        gpus = _visible_gpus()
        count = _slot_count(default=len(gpus) or max(cores, min(slots_per_trial, _MOST_RANKS_PER_CORE * cores)))
        _check_fits(slots_per_trial, count, gpus)
        slots = [f"gpu/{i // len(gpus)}/{gpus[i % len(gpus)]}" if gpus else f"cpu/{i}" for i in range(count)]
        host = socket.gethostname() if is_shared(Home.open().root) else None
        return cls(sys.executable, _own_environment(), slots, cores, host=host)

    @classmethod
    def unknown(cls) -> Self:
        """Return one for an experiment whose own is lost. Activating it gives it another."""
        return cls(sys.executable, {}, [], cores=1)

    def without_the_shell(self) -> "Launch":
        kept = {name: value for name, value in self.environment.items() if name in KEPT_VARIABLES}
        return dataclasses.replace(self, environment=kept)

    @property
    def has_a_shell(self) -> bool:
        return not self.environment.keys() <= set(KEPT_VARIABLES)

    @property
    def can_start_here(self) -> bool:
        return self.host in (None, socket.gethostname())

    @property
    def has_slots(self) -> bool:
        return bool(self.slots)

    def over(self, earlier: "Launch") -> "Launch":
        """Another shell may have a new token, and may lack a variable that the trial was submitted with."""
        return dataclasses.replace(self, environment=earlier.environment | self.environment)

    def renewed(self) -> "Launch":
        """For a transfer that this command makes."""
        return dataclasses.replace(self, python=sys.executable, environment=_own_environment()).over(self)

    def free_slots(self, count: int, taken: Container[str]) -> list[str] | None:
        """`count` slots, each on a device of its own, or None until there are as many."""
        by_device: dict[str, str] = {}
        for slot in self.slots:
            if slot not in taken:
                by_device.setdefault(gpu_of(slot) or slot, slot)
        return list(by_device.values())[:count] if len(by_device) >= count else None

    def threads(self, variables: dict[str, str]) -> int:
        """A slot's share of the cores, unless OMP_NUM_THREADS says otherwise."""
        asked = (self.environment | variables).get("OMP_NUM_THREADS", "")
        return int(asked) if asked.isdecimal() and int(asked) else max(self.cores // (len(self.slots) or 1), 1)


def _own_environment() -> dict[str, str]:
    environment = dict(os.environ)
    if search_path := environment.get("PYTHONPATH"):  # a worker starts in another folder
        environment["PYTHONPATH"] = os.pathsep.join(str(Path(p).resolve()) for p in search_path.split(os.pathsep))
    return environment


def gpu_of(slot: str) -> str | None:
    return slot.split("/", 2)[2] if slot.startswith("gpu/") else None


def _check_fits(slots_per_trial: int, slots: int, gpus: list[str]) -> None:
    asked = f"resources.slots_per_trial is {slots_per_trial}"
    if gpus and slots_per_trial > len(gpus):
        raise InputError(
            f"{asked}, and each rank needs a GPU of its own, of which there are {len(gpus)}. "
            "Lower it, or set CUDA_VISIBLE_DEVICES= to train on the CPU."
        )
    if slots_per_trial > slots:
        raise InputError(f"{asked}, and there are only {slots} slots. Lower it, or raise HARNESS_SLOTS.")


def _slot_count(default: int) -> int:
    if not (text := os.environ.get("HARNESS_SLOTS", "").strip()):
        return min(default, _MOST_SLOTS)
    if not (text.isdecimal() and 1 <= int(text) <= _MOST_SLOTS):
        raise InputError(f"HARNESS_SLOTS is {text!r}. Set it to a whole number from 1 to {_MOST_SLOTS}, or unset it.")
    return int(text)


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
