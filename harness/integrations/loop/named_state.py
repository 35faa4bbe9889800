"""Sorts what a script has named as its state into the parts of a state map."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from harness.checkpoint.format.lazy_tensor import References
from harness.checkpoint.state.models import Gradients, LooseParameters, ModelModes, ModelWeights, RankBuffers
from harness.checkpoint.state.names import loose_parameters, named_parameters
from harness.checkpoint.state.objects import ObjectState, ScalerState, SchedulerState
from harness.checkpoint.state.optimizers import OptimizerState, ZeroRedundancyState
from harness.checkpoint.state.part import Part
from harness.integrations.attachment.optimizer_settings import unwrap_accelerates
from harness.training.backends.ddp import is_torchs_zero
from trial_api import TrialError
from trial_api._runtime import is_optimizer, is_stateful


def is_an_accelerator(thing: object) -> bool:
    return any(base.__module__ == "accelerate.accelerator" for base in type(thing).__mro__)


class _AcceleratorsCount:
    """How many batches of an accumulation an Accelerator has seen."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._accelerator.step, "sync_gradients": self._accelerator.sync_gradients}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._accelerator.step, self._accelerator.sync_gradients = state["step"], state["sync_gradients"]


class NamedState:
    def __init__(self, things: Iterable[object]) -> None:
        self.models: list[torch.nn.Module] = []
        self.optimizers: list[Any] = []
        self.schedulers: list[Any] = []
        self.scalers: list[Any] = []
        self.objects: list[Any] = []
        self._seen: dict[int, object] = {}
        for thing in things:
            self.add(thing)

    def add(self, thing: Any) -> None:
        thing = unwrap_accelerates(thing)
        if thing is None or id(thing) in self._seen:
            return
        self._seen[id(thing)] = thing
        if is_an_accelerator(thing):
            for each in (*thing._models, *thing._optimizers, *thing._schedulers, thing.scaler, *thing._custom_objects):
                self.add(each)
            self.objects.append(_AcceleratorsCount(thing))
        elif isinstance(thing, torch.nn.Module):
            self._add_model(thing)
        elif is_optimizer(thing):
            self.optimizers.append(thing)
        elif isinstance(thing, LRScheduler):
            self.schedulers.append(thing)
        elif isinstance(thing, torch.amp.GradScaler):
            self.scalers.append(thing)
        elif is_stateful(thing):
            self.objects.append(thing)
        else:
            raise TrialError(
                f"Loop() was given a {type(thing).__name__}, which has no state_dict. Name models, optimizers, "
                "schedulers and the like. The script's plain variables are saved without being named."
            )

    def _add_model(self, model: torch.nn.Module) -> None:
        """Keep the outermost of the wrappers around one model, such as DDP's."""
        for index, known in enumerate(self.models):
            if any(each is known for each in model.modules()):
                self.models[index] = model
                return
            if any(each is model for each in known.modules()):
                return
        self.models.append(model)

    @property
    def device(self) -> torch.device:
        devices = (parameter.device for model in self.models for parameter in model.parameters())
        return next((device for device in devices if device.type == "cuda"), torch.device("cpu"))

    def by_name(self) -> References:
        kinds = {"models": self.models, "optimizers": self.optimizers, "lr_schedulers": self.schedulers}
        kinds |= {"scalers": self.scalers, "objects": self.objects}
        return {f"{kind}/{index}": thing for kind, things in kinds.items() for index, thing in enumerate(things)}

    def weights(self) -> dict[str, Part]:
        parts: dict[str, Part] = {f"models/{index}": ModelWeights(model) for index, model in enumerate(self.models)}
        parts["loose_parameters"] = LooseParameters(functools.partial(loose_parameters, self.models, self.optimizers))
        return parts

    def parts(self, ranks: int) -> dict[str, Part]:
        parameters, parts = functools.partial(named_parameters, self.models, self.optimizers), self.weights()
        for index, model in enumerate(self.models):
            parts[f"model_modes/{index}"] = ModelModes(model)
            if ranks > 1:
                parts[f"buffers/{index}"] = RankBuffers(model)
        for index, optimizer in enumerate(self.optimizers):
            kind = ZeroRedundancyState if is_torchs_zero(optimizer) else OptimizerState
            parts[f"optimizers/{index}"] = kind(optimizer, parameters)
        parts |= {f"lr_schedulers/{index}": SchedulerState(each) for index, each in enumerate(self.schedulers)}
        parts |= {
            f"scaler/{index}" if index else "scaler": ScalerState(each) for index, each in enumerate(self.scalers)
        }
        parts |= {f"objects/{index}": ObjectState(each, per_rank=True) for index, each in enumerate(self.objects)}
        return parts | {"gradients": Gradients(parameters)}
