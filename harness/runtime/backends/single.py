"""One process on one device."""

from typing import TypeVar

import torch

from trial_api._backend import Distributed

_Value = TypeVar("_Value")


class _OnlyRank:
    rank = local_rank = cross_rank = 0
    size = local_size = cross_size = 1

    def get_rank(self) -> int:
        return self.rank

    def get_size(self) -> int:
        return self.size

    def get_local_rank(self) -> int:
        return self.local_rank

    def get_num_agents(self) -> int:
        return self.cross_size

    def allgather(self, stuff: _Value) -> list[_Value]:
        return [stuff]

    def broadcast(self, stuff: _Value) -> _Value:
        return stuff

    gather = gather_local = allgather_local = allgather
    broadcast_local = broadcast


class SingleProcess:
    name = "single"

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.distributed: Distributed = _OnlyRank()

    def prepare_model(self, model: torch.nn.Module) -> torch.nn.Module:
        return model.to(self.device)
