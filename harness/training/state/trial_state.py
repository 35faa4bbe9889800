"""What a live PyTorchTrial gives to a save: its state map and its hooks."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from harness.checkpoint.format import shards
from harness.checkpoint.format.lazy_tensor import References
from harness.checkpoint.format.tensor_file import sample_of
from harness.checkpoint.state.copies.part import WEIGHT_COPIES, WeightCopies
from harness.checkpoint.state.copies.search import Holders
from harness.checkpoint.state.copies.sources import Sample
from harness.checkpoint.state.models import Gradients, LooseParameters, ModelModes, ModelWeights, NamedTensors
from harness.checkpoint.state.names import inner_parameters, loose_parameters, named_parameters
from harness.checkpoint.state.objects import Format1Reducer, ObjectState, ScalerState, SchedulerState
from harness.checkpoint.state.optimizers import OptimizerState, exports_state_of
from harness.checkpoint.state.part import Part
from harness.checkpoint.state.state_map import StateMap
from harness.training.backends.single import SingleProcess
from harness.training.callbacks import overrides
from harness.training.live_trial import LiveTrial
from harness.training.state.rng import RngState
from harness.training.state.saving.saver import SaveHooks
from trial_api import PyTorchCallback, PyTorchTrial, PyTorchTrialContext
from trial_api._runtime import Run, has_state_dict, inner_optimizers, optimizers_inside, torch_internals


def references_of(trial: PyTorchTrial, context: PyTorchTrialContext, run: Run) -> References:
    """Return the live objects that other state may point to. A saved copy would leave it pointing at the copy."""
    return {
        "trial": trial,
        "context": context,
        **{f"models/{index}": model for index, model in enumerate(run.models)},
        **{f"optimizers/{index}": optimizer for index, optimizer in enumerate(run.optimizers)},
    }


def inference_parts(run: Run, backend: SingleProcess) -> dict[str, Part]:
    parts: dict[str, Part] = {f"models/{index}": ModelWeights(model) for index, model in enumerate(run.models)}
    parts |= {f"model_modes/{index}": ModelModes(model) for index, model in enumerate(run.models)}
    parts["loose_parameters"] = LooseParameters(functools.partial(loose_parameters, run.models, run.optimizers))
    parts |= {f"objects/{name}": backend.object_part(thing) for name, thing in run.objects.items()}
    parts |= {f"object_modes/{n}": ModelModes(t) for n, t in run.objects.items() if isinstance(t, torch.nn.Module)}
    return parts


def training_state(live: LiveTrial, runtime_parts: Mapping[str, Part]) -> StateMap:
    run, backend = live.run, live.backend
    references = references_of(live.trial, live.context, run)
    parameters = functools.partial(named_parameters, run.models, run.optimizers, optimizers_inside(*run.optimizers))
    inference = inference_parts(run, backend)
    # The generators come first, so that they are captured before any `state_dict` can draw from them.
    parts: dict[str, Part] = {"rng": RngState(live.rng)}
    parts |= {name: part for name, part in inference.items() if isinstance(part, ModelWeights)}
    parts[WEIGHT_COPIES] = WeightCopies(
        run.models, functools.partial(_holders, live), functools.partial(_samples, live)
    )
    parts |= inference | _optimizer_parts(run, backend, parameters)
    parts |= live.optimizer_modes.parts()
    parts |= {f"lr_schedulers/{i}": SchedulerState(scheduler) for i, scheduler in enumerate(run.lr_schedulers)}
    if (scaler := run.precision.apex or run.precision.scaler) is not None:
        parts["scaler"] = ScalerState(scaler)
    parts["gradients"] = Gradients(parameters)
    parts |= backend.own_parts(parameters)
    for name, callback in live.callbacks.by_name.items():
        has_state = overrides(callback, PyTorchCallback, "state_dict")
        parts[f"callbacks/{name}"] = backend.object_part(callback, is_bookkeeping=not has_state)
    for index, wrapped in enumerate(run.reducers):
        if has_state_dict(wrapped.reducer):
            parts[f"reducers/{index}"] = ObjectState(wrapped.reducer, per_rank=True)
        elif wrapped.for_training:
            parts[f"reducers/{index}"] = Format1Reducer(wrapped.reducer)
    parts |= runtime_parts
    return StateMap(parts, references)


def _optimizer_parts(run: Run, backend: SingleProcess, parameters: NamedTensors) -> dict[str, Part]:
    wrapped = [backend.optimizer_part(optimizer, parameters) for optimizer in run.optimizers]
    parts: dict[str, Part] = {f"optimizers/{index}": part for index, part in enumerate(wrapped)}
    masters = functools.partial(inner_parameters, run.models, run.optimizers, optimizers_inside(*run.optimizers))
    if masters():
        parts["inner_parameters"] = LooseParameters(masters, required=False)
    for index, optimizer in enumerate(run.optimizers):
        if not wrapped[index].is_scattered:
            for path, inner in _needing_a_part(optimizer, run.optimizers).items():
                parts[f"inner_optimizers/{index}/{path}"] = OptimizerState(inner, parameters)
    attached = (each for weight in parameters().values() for each in torch_internals.optimizers_in_backward(weight))
    for index, optimizer in enumerate(each for each in attached if each not in run.optimizers):
        parts[f"backward_optimizers/{index}"] = OptimizerState(optimizer, parameters)
    return parts


def _needing_a_part(optimizer: Optimizer, wrapped: Sequence[Optimizer]) -> dict[str, Optimizer]:
    """Return the optimizers inside this one whose state no other part has."""
    needing, states = {}, [getattr(optimizer, "state", None)]
    for path, inner in inner_optimizers(optimizer).items():
        state = getattr(inner, "state", None)
        if inner in wrapped or (state is not None and any(state is each for each in states)):
            continue
        # Stored checkpoints have a part for each direct attribute, even if the outer state repeats it.
        if "/" not in path or not exports_state_of(optimizer, inner):
            needing[path] = inner
            states.append(state)
    return needing


def _holders(live: LiveTrial) -> Holders:
    run = live.run
    wrapped = {f"objects/{name}": thing for name, thing in run.objects.items()}
    unwrapped: dict[str, object] = {f"trial/{name}": thing for name, thing in vars(live.trial).items()}
    for name, callback in live.callbacks.by_name.items():
        (wrapped if overrides(callback, PyTorchCallback, "state_dict") else unwrapped)[f"callbacks/{name}"] = callback
    return Holders(run.optimizers, wrapped, unwrapped, ignored=[live.trial, live.context, run, live.backend])


def _samples(live: LiveTrial, tensors: Sequence[torch.Tensor]) -> list[Sample]:
    """Sample each tensor, as a collective. That of a sharded one covers all its shards, so that the ranks agree."""
    samples = [part[sample_of(part.shape)].flatten().cpu().clone() for part in map(live.backend.readable, tensors)]
    sharded = {index: samples[index] for index, tensor in enumerate(tensors) if shards.is_sharded(tensor)}
    if sharded:
        everywhere = live.ranks.allgather(sharded)
        for index in sharded:
            samples[index] = torch.cat([theirs[index] for theirs in everywhere])
    return samples


def save_hooks(live: LiveTrial) -> SaveHooks:
    def flush_tensorboard() -> None:
        if live.run.tensorboard_writer is not None:
            live.run.tensorboard_writer.flush()

    def hook(names: Sequence[str], call: Callable[[Any], object]) -> Callable[[Any], object] | None:
        def leaving_the_weights_alone(argument: Any) -> None:
            with live.optimizer_modes.undone():
                call(argument)

        return leaving_the_weights_alone if live.callbacks.any_overrides(*names) else None

    callbacks = live.callbacks
    return SaveHooks(
        before=flush_tensorboard,
        edit=hook(["on_checkpoint_save_start"], functools.partial(callbacks.call, "on_checkpoint_save_start")),
        written=hook(["on_checkpoint_end", "on_checkpoint_write_end"], callbacks.checkpoint_written),
        stored=hook(["on_checkpoint_upload_end"], lambda uuid: callbacks.call("on_checkpoint_upload_end", uuid=uuid)),
    )
