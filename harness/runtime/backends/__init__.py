"""One file for each way of running a trial, and in `support/` the mechanisms that they are built from."""

import torch

from harness.checkpoint.manifest import Manifest
from harness.config.experiment import ExperimentConfig
from harness.runtime.backends.single import SingleProcess
from harness.runtime.ranks.team import Team, start_group_of_one


def open_backend(config: ExperimentConfig, team: Team, device: torch.device, saved: Manifest | None) -> SingleProcess:
    name = config.runtime.backend
    if config.resources.ranks > 1:
        name = name or "ddp"
    elif name is None and (saved is None or saved.runtime.backend == SingleProcess.name):
        return SingleProcess(device, team)
    else:  # nothing to share out, but a trial that has had a process group may rely on one
        start_group_of_one(device)
        name = "ddp"
    # Imported here, since torch's sharding takes a second to load.
    from harness.runtime.backends import ddp, fsdp, zero

    return {"ddp": ddp.Ddp, "zero": zero.Zero, "fsdp": fsdp.Fsdp}[name](device, team, config)
