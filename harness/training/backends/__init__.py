"""One file for each way of running a trial, and in `support/` the mechanisms that they are built from."""

import importlib
from typing import Any

import torch

from harness.checkpoint.format.manifest import Manifest
from harness.config.experiment import ExperimentConfig
from harness.training.backends.single import SingleProcess
from harness.training.distributed.process_groups import ProcessGroups, start_group_of_one

_CLASSES = {"ddp": "Ddp", "zero": "Zero", "fsdp": "Fsdp", "horovod": "Horovod", "xla": "Xla", "xla_spmd": "XlaSpmd"}
_NEED_NO_LIBRARY = (None, "ddp", "zero", "fsdp")


def start_library(config: ExperimentConfig, process_groups: ProcessGroups, device: torch.device) -> torch.device:
    name = config.runtime.backend
    chosen: type[SingleProcess] = SingleProcess if name is None else _import_backend(name)
    return chosen.start_library(config, process_groups, device)


def open_backend(
    config: ExperimentConfig, process_groups: ProcessGroups, device: torch.device, saved: Manifest | None
) -> SingleProcess:
    name = config.runtime.backend
    if process_groups.runtime.size == 1:
        if name is None and (saved is None or saved.runtime.backend == SingleProcess.name):
            return SingleProcess(device, process_groups)
        start_group_of_one(device)  # a trial that has had a process group may rely on one
        name = "ddp" if name in _NEED_NO_LIBRARY else name  # one rank has nothing to shard
    backend: SingleProcess = _import_backend(name or "ddp")(device, process_groups, config)
    return backend


def _import_backend(name: str) -> Any:
    """Import a backend on demand: torch's sharding takes a second to load, and other libraries may be missing."""
    return getattr(importlib.import_module(f"{__name__}.{name}"), _CLASSES[name])
