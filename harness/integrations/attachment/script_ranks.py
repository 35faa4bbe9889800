"""Joins the ranks that a script has started by itself, with whichever launcher."""

import os
from collections.abc import Iterable, Sequence
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from harness.errors import HarnessError
from harness.protocol.spec import AttemptSpec
from harness.ranks import RankInfo, Ranks
from harness.training.distributed.network import interface_variables, own_node
from harness.training.distributed.process_groups import GroupRanks, ProcessGroups, beside_the_default_group
from trial_api._runtime import torch_internals


def groups_of_the_script(spec: AttemptSpec) -> ProcessGroups:
    """Return the runtime's groups. If the script has started torch's default group, this is a collective."""
    nodes, size = max(len(spec.nodes), 1), dist.get_world_size() if dist.is_initialized() else 1
    if size == 1 and nodes > 1:
        raise HarnessError(
            f"The trial has {nodes} nodes, and the script trains alone on each. "
            "Begin the entrypoint with: python3 -m determined.launch.torch_distributed"
        )
    if size == 1 and RankInfo.from_environment().size > 1:
        raise HarnessError(
            f"The script runs as {RankInfo.from_environment().size} processes that have not joined a process group, "
            "so each would train alone. Call torch.distributed.init_process_group(), or on the CPU ask the trainer "
            "for it, as with use_cpu=True."
        )
    if size == 1:
        return ProcessGroups()
    rank, local_size = dist.get_rank(), max(size // nodes, 1)
    place = RankInfo(rank, size, rank % local_size, local_size, own_node(spec), nodes)
    with mock.patch.dict(os.environ, interface_variables(place)):
        return beside_the_default_group(place, spec.config.checkpoint_storage.save_on_rank)


def any_rank_has(flags: Sequence[bool], ranks: Ranks) -> list[bool]:
    """Return for each flag whether any rank has it. This is a collective, and far quicker than one of objects."""
    if not isinstance(ranks, GroupRanks):
        return list(flags)
    votes = torch.tensor(flags, dtype=torch.uint8, device="cpu")
    dist.all_reduce(votes, dist.ReduceOp.MAX, ranks.group)
    return list(map(bool, votes.tolist()))


def keep_the_order_of_sums(models: Iterable[torch.nn.Module], ranks: Ranks) -> None:
    """Have DDP add up a process's first gradients as it does the later ones. A sum of two has only one order."""
    if ranks.size > 2:
        for layer in (layer for model in models for layer in model.modules()):
            if isinstance(layer, DistributedDataParallel):
                torch_internals.keep_ddp_buckets(layer)
