"""One process on one device. The other backends override what differs."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from harness.checkpoint.format import shards
from harness.checkpoint.state.models import NamedTensors
from harness.checkpoint.state.objects import ObjectState
from harness.checkpoint.state.optimizers import OptimizerState
from harness.checkpoint.state.part import Part
from harness.checkpoint.write.write_plan import EncodedState
from harness.config.experiment import ExperimentConfig
from harness.training.device.conditions import device_conditions
from harness.training.distributed.process_groups import ProcessGroups
from trial_api._runtime import PartitionSpec, Run

NULL_CONTEXT = contextlib.nullcontext()


class SingleProcess:
    name = "single"
    # A lazy device compiles each new computation, and may lay its inputs out anew. So the runtime does none on it.
    is_lazy = False

    def __init__(self, device: torch.device, process_groups: ProcessGroups) -> None:
        self.device = device
        self.process_groups = process_groups
        self.distributed = process_groups.trial
        self._ranks = process_groups.runtime
        self.device_conditions = device_conditions(device, self._ranks)

    @classmethod
    def start_library(
        cls, config: ExperimentConfig, process_groups: ProcessGroups, device: torch.device
    ) -> torch.device:
        """Start the backend's library and return the device. Every rank calls this before importing the trial."""
        return device

    # For the context, whose `Backend` protocol describes these

    def prepare_model(self, model: torch.nn.Module) -> torch.nn.Module:
        return model.to(self.device)

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, fp16_compression: bool | None, passes: int) -> None:
        pass

    def backward(
        self, loss: torch.Tensor, gradient: torch.Tensor | None, retain_graph: bool, create_graph: bool
    ) -> None:
        loss.backward(gradient, retain_graph, create_graph)

    def stepping(self, optimizer: torch.optim.Optimizer) -> contextlib.AbstractContextManager[Any]:
        return NULL_CONTEXT

    def clipping(self) -> contextlib.AbstractContextManager[Any]:
        return NULL_CONTEXT

    def gradients(self, parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [parameter.grad for parameter in parameters if parameter.grad is not None]

    def mark_sharding(self, tensor: torch.Tensor, partition_spec: PartitionSpec) -> None:
        pass

    # For the controller

    def adopt(self, run: Run) -> None:
        """Take charge of the trial's models and optimizers, once it has wrapped them all."""

    def begin_batch(self, batch_idx: int) -> None:
        pass

    def end_batch(self) -> None:
        pass

    def spread(self, batch: Any) -> None:
        """Shard a batch that is on the device over the devices of this process."""

    def mark_step(self) -> None:
        """End a unit of work. A device that only records operations runs them now."""

    def validating(self) -> contextlib.AbstractContextManager[Any]:
        """Wrap a validation on every rank. Inside, each rank evaluates the model that a checkpoint would hold."""
        return NULL_CONTEXT

    def evaluating_unevenly(self) -> contextlib.AbstractContextManager[Any]:
        """Let each rank call the models as often as it likes. Every rank has to enter this context."""
        return NULL_CONTEXT

    # For checkpoints

    def conditions(self) -> dict[str, Any]:
        """Return what an exact resume depends on, apart from the user's code, by the names that a resume reports."""
        return {
            "number of ranks": self.distributed.size,
            "device": self.device.type,
            "thread count": torch.get_num_threads(),
            "torch version": str(torch.__version__),
            **self.device_conditions,
        }

    def optimizer_part(self, optimizer: torch.optim.Optimizer, parameters: NamedTensors) -> OptimizerState:
        return OptimizerState(optimizer, parameters)

    def object_part(self, thing: object, is_bookkeeping: bool = False) -> ObjectState:
        return ObjectState(thing, per_rank=True, is_bookkeeping=is_bookkeeping)

    def readable(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return this rank's values of the tensor, in a form that the runtime may compute on."""
        return shards.local(tensor).detach()

    def for_saving(self, state: EncodedState) -> EncodedState:
        return state

    def for_restoring(self, parts: dict[str, Any]) -> dict[str, Any]:
        return parts

    def own_parts(self, parameters: NamedTensors) -> dict[str, Part]:
        """Return the state that only this backend has."""
        return {}
