"""What the context needs from whichever backend runs the trial."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

import torch

_Value = TypeVar("_Value")
PartitionSpec = Sequence[str | tuple[str, ...] | None]  # for each dimension, the mesh axes that it is divided along


class Distributed(Protocol):
    """This process's place among the trial's ranks. The `_local` collectives span one machine."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    cross_rank: int
    cross_size: int

    def get_rank(self) -> int: ...
    def get_size(self) -> int: ...
    def get_local_rank(self) -> int: ...
    def get_num_agents(self) -> int: ...
    def gather(self, stuff: _Value) -> list[_Value] | None: ...
    def gather_local(self, stuff: _Value) -> list[_Value] | None: ...
    def allgather(self, stuff: _Value) -> list[_Value]: ...
    def allgather_local(self, stuff: _Value) -> list[_Value]: ...
    def broadcast(self, stuff: _Value) -> _Value: ...
    def broadcast_local(self, stuff: _Value) -> _Value: ...


class Backend(Protocol):
    name: str
    device: torch.device

    @property
    def distributed(self) -> Distributed: ...

    def prepare_model(self, model: torch.nn.Module) -> torch.nn.Module:
        """Return the model that the trial is to call, on its device."""

    def prepare_optimizer(
        self, optimizer: torch.optim.Optimizer, fp16_compression: bool | None, passes: int
    ) -> None: ...

    def backward(
        self, loss: torch.Tensor, gradient: torch.Tensor | None, retain_graph: bool, create_graph: bool
    ) -> None: ...

    def stepping(self, optimizer: torch.optim.Optimizer) -> AbstractContextManager[Any]:
        """Wrap an optimizer step. Inside, the optimizer's gradients are the average over the ranks."""

    def clipping(self) -> AbstractContextManager[Any]:
        """Wrap the trial's `clip_grads`. Inside, a reduction covers the whole gradient, even a sharded one."""

    def gradients(self, parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Return what this rank holds of the parameters' gradients, as plain tensors that may be changed in place."""

    def mark_sharding(self, tensor: torch.Tensor, partition_spec: PartitionSpec) -> None: ...
