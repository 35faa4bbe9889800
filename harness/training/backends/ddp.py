"""Every rank has the whole model, and gradients are averaged. What the trial has sharded itself is left sharded."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from harness.checkpoint.format import shards
from harness.checkpoint.state.models import NamedTensors, RankBuffers
from harness.checkpoint.state.objects import ObjectState, ShardableState
from harness.checkpoint.state.optimizers import OptimizerState, ZeroRedundancyState
from harness.checkpoint.state.part import Part
from harness.config.experiment import ExperimentConfig
from harness.training.backends.single import NULL_CONTEXT, SingleProcess
from harness.training.backends.support import replicas
from harness.training.backends.support.averaging import GradientAverager
from harness.training.backends.support.ddp_averaging import DdpAverager
from harness.training.backends.support.module_alias import with_module_attribute
from harness.training.backends.support.sharded_math import SplitMixedLists, WholeReductions
from harness.training.backends.support.sharded_modules import PendingGradients, ShardedModules
from harness.training.distributed.process_groups import ProcessGroups
from trial_api import TrialError
from trial_api._runtime import Run, has_step_hooks, parameters_of


class Ddp(SingleProcess):
    name = "ddp"

    def __init__(self, device: torch.device, process_groups: ProcessGroups, config: ExperimentConfig) -> None:
        super().__init__(device, process_groups)
        self._config = config
        self._averager = self._new_averager()
        self._sharded = ShardedModules([], self._ranks)
        self._models: list[Module] = []
        self._saved_modules: list[Module] = []
        self._ends_accumulation = False

    def _new_averager(self) -> GradientAverager:
        return DdpAverager(self._ranks, self._config.optimizations.gradient_compression, self.device)

    def prepare_model(self, model: Module) -> Module:
        if any(isinstance(layer, DistributedDataParallel) for layer in model.modules()):
            raise TrialError("wrap_model averages gradients over the ranks. Pass it the module, not a DDP around it.")
        replicas.make_equal([*model.parameters(), *model.buffers()], self._ranks)
        placed = self._place_model(model)
        is_replicated = self.distributed.size > 1 and not any(map(shards.is_sharded, placed.parameters()))
        self._models.append(with_module_attribute(placed) if is_replicated and self.name == "ddp" else placed)
        return self._models[-1]

    def _place_model(self, model: Module) -> Module:
        # A model that the trial has sharded may be offloaded on purpose.
        return model if any(map(shards.is_sharded, model.parameters())) else model.to(self.device)

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, fp16_compression: bool | None, passes: int) -> None:
        if fp16_compression is not None:
            self._averager.set_compression(parameters_of(optimizer), fp16_compression)
        if has_step_hooks(optimizer):  # the trial may step it directly
            optimizer.register_step_pre_hook(lambda *_: self._ensure_averaged(parameters_of(optimizer)))

    def backward(
        self, loss: torch.Tensor, gradient: torch.Tensor | None, retain_graph: bool, create_graph: bool
    ) -> None:
        self._averager.backward(loss, gradient, retain_graph, create_graph)
        if self._ends_accumulation:
            self._sharded.reduce_pending()

    def _ensure_averaged(self, parameters: list[torch.Tensor]) -> None:
        self._averager.ensure_averaged(parameters)
        if self._ends_accumulation:
            self._sharded.reduce_pending()

    def stepping(self, optimizer: torch.optim.Optimizer) -> contextlib.AbstractContextManager[Any]:
        parameters = parameters_of(optimizer)
        self._ensure_averaged(parameters)
        is_mixed = self._sharded and len(set(map(shards.is_sharded, parameters))) > 1
        return SplitMixedLists() if is_mixed else NULL_CONTEXT

    def clipping(self) -> contextlib.AbstractContextManager[Any]:
        return WholeReductions() if self._sharded else NULL_CONTEXT

    def gradients(self, parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        held = [shards.local(gradient) for gradient in super().gradients(parameters)]
        return held + self._sharded.pending_gradients(parameters)

    def adopt(self, run: Run) -> None:
        self._saved_modules = [thing for thing in (*run.models, *run.objects.values()) if isinstance(thing, Module)]
        self._sharded = ShardedModules(self._saved_modules, self._ranks)
        self._sharded.reshard()
        self._averager.adopt(run.models, run.optimizers, may_overlap=not self._sharded)
        replicas.make_equal(dict.fromkeys(parameters_of(*run.optimizers)), self._ranks)

    def begin_batch(self, batch_idx: int) -> None:
        batches = self._config.optimizations.aggregation_frequency
        if batch_idx % batches == 0:
            self._broadcast_buffers()
        communicates = (batch_idx + 1) % batches == 0
        self._averager.begin_batch(communicates)
        if batches > 1:
            # FSDP calls a parameter's hooks only as it reduces the gradient, and they are due in every batch.
            has_hooks = self._sharded.has_gradient_hooks
            self._sharded.set_communicates(communicates or has_hooks)
            self._ends_accumulation = communicates and not has_hooks

    def _broadcast_buffers(self) -> None:
        replicas.broadcast(replicas.persistent_buffers(self._models), self._ranks, self.device)

    def end_batch(self) -> None:
        self._averager.end_batch()
        self._ends_accumulation = False
        self._sharded.reshard()

    @contextlib.contextmanager
    def validating(self) -> Iterator[None]:
        buffers = replicas.persistent_buffers(self._models)
        own = [(buffer, buffer.clone()) for buffer in buffers] if self.distributed.rank else []
        replicas.broadcast(buffers, self._ranks, self.device)
        yield
        for buffer, values in own:
            buffer.data.copy_(values)
        self._sharded.reshard()

    def evaluating_unevenly(self) -> contextlib.AbstractContextManager[Any]:
        return self._sharded.gathering_on_demand()

    def optimizer_part(self, optimizer: torch.optim.Optimizer, parameters: NamedTensors) -> OptimizerState:
        if is_torchs_zero(optimizer):
            return ZeroRedundancyState(optimizer, parameters)
        return super().optimizer_part(optimizer, parameters)

    def object_part(self, thing: object, is_bookkeeping: bool = False) -> ObjectState:
        if self._sharded:
            return ShardableState(thing, self._sharded.parameters, is_bookkeeping)
        return super().object_part(thing, is_bookkeeping)

    def own_parts(self, parameters: NamedTensors) -> dict[str, Part]:
        parts: dict[str, Part] = {"pending_gradients": PendingGradients(self._sharded, parameters)}
        if self.distributed.size > 1:
            parts |= {f"buffers/{index}": RankBuffers(model) for index, model in enumerate(self._models)}
        return parts


def is_torchs_zero(optimizer: object) -> bool:
    module = sys.modules.get("torch.distributed.optim")  # importing it prints warnings
    return module is not None and isinstance(optimizer, module.ZeroRedundancyOptimizer)
