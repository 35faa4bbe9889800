"""The allocation that a user's own job has, as slots for `harness run`."""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from harness.errors import InputError
from harness.executors.slurm.commands import Slurm, SlurmRefused, counts_by_node
from harness.executors.slurm.job.gpus import allotted_gpus, gpus_of_this_job
from harness.policy.slots import MOST_RANKS_PER_CORE
from harness.protocol.spec import Node
from harness.records import Launch


@dataclass(frozen=True)
class Allocation:
    run: str  # the job's id, and a count that rises with every requeue

    @property
    def job_id(self) -> str:
        return self.run.partition(".")[0]

    def is_superseded_by(self, launch: Launch) -> bool:
        """Return whether the launch belongs to another run of the same job."""
        return launch.allocation != self.run and Allocation(launch.allocation or "").job_id == self.job_id

    @classmethod
    def around_this_process(cls) -> Self | None:
        """Return this process's allocation, or None outside a job or where `srun` is missing, as in a container."""
        job_id = os.environ.get("SLURM_JOB_ID")
        if not (job_id and os.environ.get("SLURM_JOB_NODELIST") and shutil.which("srun")):
            return None
        return cls(f"{job_id}.{os.environ.get('SLURM_RESTART_COUNT', 0)}")

    def slots(self, ranks: int, asked_for: int | None) -> tuple[list[str], int]:
        """Return the slots and the number of cores. A slot is a GPU, or else a task if there are enough, or a core."""
        slurm = Slurm.of_this_job()
        try:
            nodes = slurm.run("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()
            gpus = gpus_of_this_job(slurm) if ranks else allotted_gpus(os.environ)
        except SlurmRefused as error:
            raise InputError(f"Cannot list the nodes of Slurm job {self.job_id}: {error}.") from None
        cores = counts_by_node(os.environ.get("SLURM_JOB_CPUS_PER_NODE", "")) or [1] * len(nodes)
        tasks = counts_by_node(os.environ.get("SLURM_TASKS_PER_NODE", ""))
        if gpus:
            counts = [gpus] * len(nodes)
        elif asked_for is not None:
            counts = _spread_evenly(asked_for, len(nodes))
        elif len(tasks) == len(nodes) and sum(tasks) >= max(ranks, 2):
            counts = tasks
        else:
            counts = (
                cores
                if sum(cores) >= ranks
                else _spread_evenly(min(ranks, MOST_RANKS_PER_CORE * sum(cores)), len(nodes))
            )
        if ranks > sum(counts):
            raise InputError(
                f"resources.slots_per_trial is {ranks}, and Slurm job {self.job_id} has {sum(counts)} slots. "
                "Lower it, or ask Slurm for more."
            )
        kind = "gpu" if gpus else "cpu"
        places = ((node, index) for node, count in zip(nodes, counts, strict=True) for index in range(count))
        return [f"job/{self.job_id}/{node}/{kind}/{index}" for node, index in places], sum(cores)


def _spread_evenly(count: int, nodes: int) -> list[int]:
    return [len(range(node, count, nodes)) for node in range(nodes)]


def nodes_of_slots(slots: Sequence[str], addresses: Mapping[str, str]) -> list[Node]:
    """Return the nodes that have those slots. A trial that takes no slot runs on the first node."""
    places = [slot.split("/")[2:] for slot in slots] or [[next(iter(addresses)), "cpu", "0"]]
    return [
        Node(name=name, address=address, ranks=len(own), gpus=[int(index) for _, kind, index in own if kind == "gpu"])
        for name, address in addresses.items()
        if (own := [place for place in places if place[0] == name])
    ]
