"""How many GPUs a running job has on each of its nodes."""

import os
import re
from collections.abc import Mapping

from harness.errors import InputError
from harness.executors.devices.visible import visible_gpus
from harness.executors.slurm.commands import Slurm, counts_by_node
from harness.protocol.worker_variables import ASK_FOR_THE_CPU


def has_gpus_by_task(variables: Mapping[str, str]) -> bool:
    return "SLURM_GPUS_PER_TASK" in variables or "gpu" in variables.get("SLURM_TRES_PER_TASK", "")  # TRES is newer.


def allotted_gpus(variables: Mapping[str, str]) -> int:
    """Return the first node's count, which is all the variables tell. Raise InputError if others seem to differ."""
    listed = variables.get("SLURM_JOB_GPUS") or variables.get("SLURM_STEP_GPUS") or ""
    here = int(variables.get("SLURM_GPUS_ON_NODE") or len(list(filter(None, listed.split(",")))))
    tasks = counts_by_node(variables.get("SLURM_TASKS_PER_NODE", ""))
    in_all = sum(map(int, re.findall(r"(?:^|[:,])(\d+)(?=,|$)", variables.get("SLURM_GPUS", ""))))
    if (in_all and tasks and in_all != here * len(tasks)) or (has_gpus_by_task(variables) and len({*tasks}) > 1):
        job = variables.get("SLURM_JOB_ID")
        raise InputError(f"The nodes of Slurm job {job} differ in their GPUs. Ask for them with --gpus-per-node.")
    return here


def gpus_of_this_job(slurm: Slurm) -> int:
    """Return the count on this node. It may raise InputError, and what `Slurm.run` does.

    Some clusters give out whole nodes, and have not told Slurm of their GPUs. A job then has all that it finds.
    """
    if (allotted := allotted_gpus(os.environ)) or not (name := os.environ.get("SLURMD_NODENAME")):
        return allotted
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "" or (node := slurm.node(name)).has_gpus:
        return 0
    if (found := len(visible_gpus())) and counts_by_node(os.environ["SLURM_JOB_CPUS_PER_NODE"])[0] < node.cores:
        raise InputError(
            f"Slurm does not allot the GPUs of {name}, so another job there may use them too. "
            f"Ask for whole nodes, with sbatch's --exclusive. {ASK_FOR_THE_CPU}"
        )
    return found
