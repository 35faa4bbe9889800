"""Weights, and the state of a model that `state_dict` leaves out."""

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from harness.checkpoint.format import shards
from harness.checkpoint.format.encoding import dtype_name
from harness.checkpoint.format.lazy_tensor import StoredTensor, loaded, map_leaves
from harness.checkpoint.restore.preloading import Destinations
from harness.checkpoint.restore.report import Mismatch, MismatchKind, RestoreReport
from harness.checkpoint.state.aliases import ModuleTensors, are_same, memory_of
from harness.checkpoint.state.names import bare_name, by_bare_name
from harness.checkpoint.state.part import Apply, Part
from harness.text import abbreviate
from trial_api._runtime import torch_internals

NamedTensors = Callable[[], dict[str, torch.Tensor]]


class ModelWeights(Part):
    required = loads_its_own_tensors = True

    def __init__(self, model: Module) -> None:
        self._model = model

    @property
    def model(self) -> Module:
        return self._model

    def capture(self) -> dict[str, Any]:
        state = by_bare_name(self._model, self._model.state_dict().items())
        # Tensors without an address are known to be tied only by being one object.
        parameters = by_bare_name(self._model, self._model.named_parameters(remove_duplicate=False))
        first: dict[int, Any] = {}
        for key, parameter in parameters.items():
            if isinstance(state.get(key), torch.Tensor) and shards.address_of(parameter) is None:
                state[key] = first.setdefault(id(parameter), state[key])
        return state

    def match(self, name: str, saved: Any, report: RestoreReport) -> Apply:
        live = self.capture()
        saved = self._complete(name, saved, live, report)
        # A buffer may be filled in or grow as training goes, so it takes the saved shape.
        slots = _buffer_slots(self._model, persistent=True)
        reshaped = [
            key
            for key in slots
            if key in saved
            and shape_of(live.get(key)) != shape_of(saved[key])
            and (report.is_same_trial or key not in live or not live[key].numel())
        ]
        if reshaped:
            report.adapted.append(f"These buffers of {name} take their saved shape: {', '.join(reshaped)}.")
        _compare(name, live | {key: saved[key] for key in reshaped}, saved, report)

        def apply() -> None:
            for key in reshaped:
                _replace_buffer(*slots[key], loaded(saved[key]), _device_of(self._model))
            self._load(saved)

        return apply

    def _complete(self, name: str, saved: Any, live: Mapping[str, Any], report: RestoreReport) -> dict[str, Any]:
        """Return `saved` with a tied tensor under each of its names, and without buffers that are no longer saved."""
        dropped = saved.keys() & _buffer_slots(self._model, persistent=False).keys()
        report.unused += [f"{name}/{key}" for key in sorted(dropped)]
        completed = {key: value for key, value in saved.items() if key not in dropped}
        tied: dict[int, list[str]] = collections.defaultdict(list)
        for key, parameter in by_bare_name(self._model, self._model.named_parameters(remove_duplicate=False)).items():
            if key in live:
                tied[id(parameter)].append(key)
        for keys in tied.values():
            present = [key for key in keys if key in completed]
            if not present:
                continue
            first = completed[present[0]]
            for key in keys:
                value = completed.setdefault(key, first)
                if value is not first and shape_of(value) == shape_of(first) and not are_same(value, first):
                    cause = "the trial ties weights that were trained apart. Untie them."
                    shown = "its own values", f"tied to {present[0]}"
                    report.mismatches.append(Mismatch(MismatchKind.DIFFERENT, f"{name}/{key}", *shown, cause))
        return completed

    def module_tensors(self, saved: Any) -> ModuleTensors:
        return ModuleTensors(self._model, saved)

    def destinations(self, saved: Any) -> Destinations:
        if any(map(_customizes_state_dict, self._model.modules())):
            return {}
        live = by_bare_name(self._model, [*self._model.named_parameters(), *self._model.named_buffers()])
        return {
            saved[key]: tensor.detach()
            for key, tensor in live.items()
            if isinstance(saved.get(key), StoredTensor)
            and not shards.is_sharded(tensor)
            and memory_of(tensor)
            and shape_of(tensor) == shape_of(saved[key])
        }

    def _load(self, saved: Mapping[str, Any]) -> None:
        """Load one tensor at a time. `load_state_dict` still runs, on the live tensors, for hooks and extra state."""
        model = self._model
        own = {memory_of(tensor) for tensor in (*model.parameters(), *model.buffers())} - {None}
        current = model.state_dict()
        state: Any = collections.OrderedDict()
        for key, target in current.items():
            value = saved[bare_name(model, key)]
            if isinstance(value, StoredTensor) and memory_of(target) in own:
                state[key] = value.read_into(target.detach())
            else:
                state[key] = map_leaves(value, functools.partial(loaded_like, target))
        versions = torch_internals.layer_versions.name
        setattr(state, versions, getattr(current, versions, None))
        model.load_state_dict(state)


class RankBuffers(Part):
    """A model's persistent buffers as one rank has them. `ModelWeights` saves only rank 0's."""

    per_rank = is_bookkeeping = True

    def __init__(self, model: Module) -> None:
        self._model = model

    def capture(self) -> dict[str, Any]:
        buffers = _buffers(self._model, persistent=True)
        # Copy them, or they would be taken for the tensors that the ranks share.
        return {name: None if buffer is None else buffer.detach().clone() for name, buffer in buffers.items()}

    def match(self, name: str, saved: Any, report: RestoreReport) -> Apply:
        return lambda: _restore_buffers(self._model, saved, persistent=True)


class ModelModes(Part):
    """Which layers are in eval mode or frozen, and the buffers that are not persistent."""

    per_rank = is_bookkeeping = True

    def __init__(self, model: Module) -> None:
        self._model = model

    @property
    def model(self) -> Module:
        return self._model

    def capture(self) -> dict[str, Any]:
        model = self._model
        layers, parameters = by_bare_name(model, model.named_modules()), by_bare_name(model, model.named_parameters())
        return {
            "eval": [name for name, layer in layers.items() if not layer.training],
            "frozen": [name for name, parameter in parameters.items() if not parameter.requires_grad],
            "buffers": _buffers(model, persistent=False),
        }

    def match(self, name: str, saved: Any, report: RestoreReport) -> Apply:
        model = self._model
        evaluating, frozen = set(saved["eval"]), set(saved["frozen"])
        slots = _buffer_slots(model, persistent=False)
        report.unused += [f"{name}/{key}" for key in saved["buffers"] if key not in slots]
        if changed := sorted(frozen.symmetric_difference(self.capture()["frozen"])):
            report.adapted.append(
                f"requires_grad is set as it was saved, not as it was built, for {abbreviate(changed, 4)}."
            )

        def apply() -> None:
            for key, layer in model.named_modules():
                layer.training = bare_name(model, key) not in evaluating
            for key, parameter in model.named_parameters():
                parameter.requires_grad = bare_name(model, key) not in frozen
            _restore_buffers(model, saved["buffers"], persistent=False)

        return apply

    def module_tensors(self, saved: Any) -> ModuleTensors:
        return ModuleTensors(self._model, saved["buffers"])


class LooseParameters(Part):
    def __init__(self, parameters: NamedTensors, required: bool = True) -> None:
        self._parameters = parameters
        self.required = required
        self.is_bookkeeping = not parameters()

    def capture(self) -> dict[str, torch.Tensor]:
        return {name.rpartition("/")[2]: parameter.detach() for name, parameter in self._parameters().items()}

    def match(self, name: str, saved: Any, report: RestoreReport) -> Apply:
        live = self.capture()
        if not report.is_same_trial and bool(live) != bool(saved):  # as when only one of the trials has master weights
            if name in report.restored:
                report.restored.remove(name)
            (report.missing if live else report.unused).append(name)
            return lambda: None
        _compare(name, live, saved, report)
        return lambda: [parameter.copy_(saved[key]) for key, parameter in live.items()]


class Gradients(Part):
    """The gradients that are set, between the batches of one optimizer step or because the trial keeps them."""

    per_rank = is_bookkeeping = loads_its_own_tensors = True

    def __init__(self, parameters: NamedTensors) -> None:
        self._parameters = parameters

    def capture(self) -> dict[str, torch.Tensor]:
        return {name: p.grad for name, p in self._parameters().items() if p.grad is not None}

    def match(self, name: str, saved: Any, report: RestoreReport) -> Apply:
        report.unused += [f"{name}/{key}" for key in saved.keys() - self._parameters().keys()]

        def apply() -> None:
            for key, parameter in self._parameters().items():
                gradient = loaded_like(parameter, saved.get(key))
                parameter.grad = None if gradient is None else gradient.to(parameter.device, parameter.dtype)

        return apply


def _customizes_state_dict(layer: Module) -> bool:
    return (
        bool(torch_internals.state_dict_hooks(layer))
        or type(layer).state_dict is not Module.state_dict
        or torch_internals.save_to_state_dict(type(layer)) is not torch_internals.save_to_state_dict(Module)
    )


def _compare(name: str, live: Mapping[str, Any], saved: Mapping[str, Any], report: RestoreReport) -> None:
    def note(fault: MismatchKind, key: str) -> None:
        shown = (str(shape_of(side[key]) or []) if key in side else "-" for side in (saved, live))
        report.mismatches.append(Mismatch(fault, f"{name}/{key}", *shown))

    for key in {**live, **saved}:
        if key not in live or key not in saved:
            note(MismatchKind.MISSING if key in live else MismatchKind.UNEXPECTED, key)
    recast = []
    for key, current in live.items():
        if key not in saved or shape_of(current) is None:
            continue
        if shape_of(saved[key]) != shape_of(current):
            note(MismatchKind.MISSHAPEN, key)
        elif saved[key].dtype != current.dtype:
            report.recast.add(f"{name}/{key}")
            recast.append(f"{key} ({dtype_name(saved[key].dtype)} to {dtype_name(current.dtype)})")
    if recast:
        report.adapted.append(f"Converted to the types that {name} has: {abbreviate(recast, 4)}.")


def shape_of(value: Any) -> list[int] | None:
    if isinstance(value, StoredTensor):
        return list(value.shape)
    return list(value.shape) if isinstance(value, torch.Tensor) and not is_lazy(value) else None


def loaded_like(live: Any, saved: Any) -> Any:
    """Read a saved leaf into memory. If `live` is sharded, read only this rank's shard."""
    if isinstance(saved, StoredTensor):
        return saved.read_like(live)
    is_whole = isinstance(saved, torch.Tensor) and saved.ndim and not shards.is_sharded(saved)
    return shards.sharded_like(live, saved) if is_whole and shards.is_sharded(live) else saved


def _buffer_slots(model: Module, persistent: bool) -> dict[str, tuple[Module, str]]:
    """Return each buffer's layer and its name there, including buffers that are None for now."""
    return {
        bare_name(model, f"{prefix}.{key}".lstrip(".")): (layer, key)
        for prefix, layer in model.named_modules()
        for key, buffer in torch_internals.own_buffers(layer).items()
        if (key not in torch_internals.non_persistent_buffer_names(layer)) == persistent and not is_lazy(buffer)
    }


def saved_tensors(model: Module) -> dict[str, torch.Tensor]:
    """Return the parameters and persistent buffers under each of their names. Unlike `state_dict`, it runs no hook."""
    buffers = {name: buffer for name, buffer in _buffers(model, persistent=True).items() if buffer is not None}
    return by_bare_name(model, model.named_parameters(remove_duplicate=False)) | buffers


def _buffers(model: Module, persistent: bool) -> dict[str, Any]:
    slots = _buffer_slots(model, persistent)
    return {name: torch_internals.own_buffers(owner)[key] for name, (owner, key) in slots.items()}


def _restore_buffers(model: Module, saved: Mapping[str, Any], persistent: bool) -> None:
    slots = _buffer_slots(model, persistent)
    for key in saved.keys() & slots.keys():
        (owner, leaf), value = slots[key], saved[key]
        buffer = torch_internals.own_buffers(owner)[leaf]
        if buffer is None or shape_of(buffer) != shape_of(value) or buffer.dtype != value.dtype:
            _replace_buffer(owner, leaf, value, _device_of(model))
        elif not torch.equal(buffer, value.to(buffer.device)):  # a constant may be an unwritable view
            buffer.detach().copy_(value)


def _replace_buffer(owner: Module, key: str, value: torch.Tensor | None, device: torch.device) -> None:
    old = torch_internals.own_buffers(owner)[key]
    setattr(owner, key, None if value is None else value.to(device if old is None else old.device, copy=True))


def _device_of(model: Module) -> torch.device:
    return next((tensor.device for tensor in (*model.parameters(), *model.buffers())), torch.device("cpu"))
