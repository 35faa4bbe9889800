"""Weights, gradients and optimizer state are sharded with torch's `fully_shard`, and gathered block by block."""

import contextlib
import copy
import ctypes
import fnmatch
import functools
import itertools
import logging
import weakref
from collections import Counter
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.nn import Module, ModuleDict, ModuleList, Parameter, Sequential
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from harness.checkpoint.format import shards
from harness.checkpoint.format.lazy_tensor import map_leaves
from harness.checkpoint.state.models import loaded_like
from harness.checkpoint.state.names import bare_name
from harness.config.experiment import ExperimentConfig
from harness.errors import nearest
from harness.training.backends.ddp import Ddp
from harness.training.backends.support.gradient_hooks import refuse_optimizers_in_backward
from harness.training.backends.support.sharded_modules import ShardedModules
from harness.training.distributed.process_groups import ProcessGroups
from trial_api import TrialError
from trial_api._runtime import Run, torch_internals

_log = logging.getLogger("harness")
_SMALLEST_BLOCK = 100_000  # in parameters; gathering a smaller block costs more time than it saves memory


class Fsdp(Ddp):
    name = "fsdp"

    def __init__(self, device: torch.device, process_groups: ProcessGroups, config: ExperimentConfig) -> None:
        super().__init__(device, process_groups, config)
        self._mesh = init_device_mesh(device.type, (process_groups.runtime.size,))
        if device.type == "cpu":
            _release_freed_memory()
        self._patterns = config.runtime.fsdp_blocks
        self._matched: set[str] = set()
        self._replacements: Any = WeakIdKeyDictionary()  # from each whole parameter to its sharded successor
        self._optimizers: list[torch.optim.Optimizer] = []
        self._copies: list[weakref.ref[Module]] = []

    def _place_model(self, model: Module) -> Module:
        if any(map(is_lazy, model.parameters())):
            raise TrialError("runtime.backend fsdp cannot shard lazy layers. Call the model once before wrap_model.")
        before = dict(model.named_parameters(remove_duplicate=False))
        kind = type(model).__name__
        if tied := [name for name, parameter in before.items() if parameter in self._replacements]:
            raise TrialError(
                f"{kind}'s {tied[0]} is tied to a model that FSDP has already sharded. "
                "Put both in one nn.ModuleDict, and wrap that."
            )
        refuse_optimizers_in_backward(before.values())
        holders = Counter(parameter for root in _roots(model) for parameter in root.parameters())
        blocks = self._shard(model, {parameter for parameter, count in holders.items() if count > 1})
        if blocks is not None:
            _log.info("FSDP gathers the weights of %s %s.", kind, f"in {blocks + 1} parts" if blocks else "all at once")
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if parameter is not before[name]:
                if torch_internals.post_accumulate_grad_hooks(before[name]):
                    raise TrialError(
                        f"{kind}'s {name} has a gradient hook, which would be lost as runtime.backend fsdp replaces "
                        "the parameter with a sharded one. Register the hook after wrap_model."
                    )
                self._replacements[before[name]] = parameter
        for optimizer in self._optimizers:
            self._replace_parameters(optimizer)
        return model

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, fp16_compression: bool | None, passes: int) -> None:
        self._optimizers.append(optimizer)
        self._replace_parameters(optimizer)
        super().prepare_optimizer(optimizer, fp16_compression, passes)

    def adopt(self, run: Run) -> None:
        if unmatched := [pattern for pattern in self._patterns or () if pattern not in self._matched]:
            layers = [layer for model in run.models for layer in model.modules()]
            kinds = sorted({type(layer).__name__.removeprefix("FSDP") for layer in layers})
            meant = nearest(unmatched[0], [kind.lower() for kind in kinds])
            raise TrialError(
                f"runtime.fsdp_blocks has {unmatched[0]!r}, which is neither the class nor the path of a layer with "
                f"weights of its own. Choose from: {', '.join(sorted(kinds, key=lambda kind: kind.lower() != meant))}."
            )
        super().adopt(run)

    def evaluating_unevenly(self) -> contextlib.AbstractContextManager[Any]:
        if not self._copies:
            return super().evaluating_unevenly()
        copies = {index: reference() for index, reference in enumerate(self._copies)}
        alive = {index: twin for index, twin in copies.items() if twin is not None}
        everywhere = set.intersection(*self._ranks.allgather(set(alive)))  # ranks collect garbage at different times
        modules = [*self._saved_modules, *(alive[index] for index in sorted(everywhere))]
        return ShardedModules(modules, self._ranks).gathering_on_demand()

    def _shard(self, model: Module, kept_whole: Container[torch.Tensor]) -> int | None:
        """Shard the model, and return the number of blocks, or None if the trial has sharded it already."""
        roots = [root for root in _roots(model) if not isinstance(root, FSDPModule)]
        blocks = 0
        for root in roots:
            meta_copy = _meta_copy(root)
            for parameter in root.parameters():
                if not parameter.is_contiguous():
                    parameter.data = parameter.data.contiguous()
            self._move_further_tensors(root)
            for block in self._blocks(root):
                self._shard_one(block, kept_whole)
                blocks += 1
            self._shard_one(root, kept_whole)
            if meta_copy is not None:  # `fully_shard` forbids deepcopy, which a trial needs to average its weights
                vars(root)["__deepcopy__"] = lambda _, root=root, meta_copy=meta_copy: self._copy(root, meta_copy)
        return blocks if roots else None

    def _move_further_tensors(self, root: Module) -> None:
        """Move the layers that hold more than weights and buffers, as a metric does. `fully_shard` moves only those."""
        for layer in root.modules():
            has_more = torch_internals.move_tensors(type(layer)) is not torch_internals.move_tensors(Module)
            tensors = itertools.chain(layer.parameters(), layer.buffers())
            if has_more and not any(tensor.is_meta or shards.is_sharded(tensor) for tensor in tensors):
                layer.to(self.device)

    def _shard_one(self, module: Module, kept_whole: Container[torch.Tensor]) -> None:
        """Shard one module. Scalars, and weights that two roots share, stay whole and are averaged as under DDP."""
        whole = {parameter for parameter in module.parameters() if not parameter.ndim or parameter in kept_whole}
        for parameter in whole:
            if not parameter.is_meta:
                parameter.data = parameter.data.to(self.device)
        module.register_forward_hook(_clone_view)
        compresses = self._config.optimizations.gradient_compression
        policy = MixedPrecisionPolicy(reduce_dtype=torch.float16 if compresses else None)
        fully_shard(module, mesh=self._mesh, reshard_after_forward=True, mp_policy=policy, ignored_params=whole)

    def _blocks(self, root: Module) -> list[Module]:
        """Return the blocks, inner ones first. Layers with tied weights stay in the block that holds them all."""
        uses: dict[int, list[str]] = {}
        for name, parameter in root.named_parameters(remove_duplicate=False):
            uses.setdefault(id(parameter), []).append(name)
        chosen: dict[str, Module] = {}
        for path, layer in list(root.named_modules())[1:]:
            whole = [p for p in layer.parameters() if not shards.is_sharded(p)]
            is_self_contained = all(name.startswith(f"{path}.") for p in whole for name in uses[id(p)])
            if whole and is_self_contained and _is_callable(layer) and self._is_block(root, path, layer, chosen):
                chosen[path] = layer
        return list(reversed(chosen.values()))

    def _is_block(self, root: Module, path: str, layer: Module, chosen: dict[str, Module]) -> bool:
        if self._patterns is not None:
            names = type(layer).__name__, bare_name(root, path)
            matching = {each for each in self._patterns if any(_matches(name, each) for name in names)}
            self._matched |= matching
            return bool(matching)
        if any(path.startswith(f"{outer}.") for outer in chosen):
            return False
        is_listed = isinstance(root.get_submodule(path.rpartition(".")[0]), ModuleList | Sequential)
        return is_listed and sum(parameter.numel() for parameter in layer.parameters()) >= _SMALLEST_BLOCK

    def _replace_parameters(self, optimizer: torch.optim.Optimizer) -> None:
        """Put the sharded parameters into an optimizer that was built before its model was wrapped."""
        for group in optimizer.param_groups:
            for index, old in enumerate(group["params"]):
                if old in self._replacements:
                    group["params"][index] = new = self._replacements[old]
                    if slots := optimizer.state.pop(old, None):
                        optimizer.state[new] = map_leaves(slots, functools.partial(loaded_like, new))

    def _copy(self, model: Module, meta_copy: Module) -> Module:
        twin = copy.deepcopy(meta_copy)
        pairs = zip(twin.parameters(), model.parameters(), strict=True)
        self._shard(twin, {ours for ours, theirs in pairs if not shards.is_sharded(theirs)})
        self._copies.append(weakref.ref(twin))
        twin.to_empty(device=self.device)
        for ours, theirs in zip(twin.parameters(), model.parameters(), strict=True):
            ours.detach().copy_(theirs.detach())
            ours.requires_grad = theirs.requires_grad
        for layer, original in zip(twin.modules(), model.modules(), strict=True):
            layer.training = original.training
            torch_internals.own_buffers(layer).update(copy.deepcopy(torch_internals.own_buffers(original)))
        return twin


def _release_freed_memory() -> None:
    """Make glibc release the gathered weights that FSDP frees. Fragmentation would triple a rank's memory."""
    mmap_threshold = -3
    with contextlib.suppress(AttributeError):  # another C library
        ctypes.CDLL(None).mallopt(mmap_threshold, 1 << 22)


def _matches(name: str, pattern: str) -> bool:
    return name.count(".") == pattern.count(".") and fnmatch.fnmatchcase(name, pattern)  # `*` matches no dot


def _is_callable(layer: Module) -> bool:
    return type(layer).forward is not Module.forward


def _roots(model: Module) -> Iterator[Module]:
    """Yield the outermost modules that the trial calls."""
    if torch_internals.COMPILED_CHILD in torch_internals.own_children(model):
        yield from _roots(model.get_submodule(torch_internals.COMPILED_CHILD))
    elif isinstance(model, ModuleList | ModuleDict) and not _is_callable(model):
        yield from (root for child in model.children() for root in _roots(child))
    else:
        yield model


def _meta_copy(model: Module) -> Module | None:
    """Return a copy whose weights and buffers are on the meta device, or None if the model cannot be copied."""
    memo: dict[int, Any] = {id(buffer): buffer.to("meta") for buffer in model.buffers()}
    for weight in model.parameters():
        memo[id(weight)] = Parameter(torch.empty(weight.shape, dtype=weight.dtype, device="meta"), weight.requires_grad)
    try:
        return copy.deepcopy(model, memo)
    except Exception:
        return None


def _clone_view(layer: Module, inputs: Any, output: Any) -> Any:
    """Clone an output that is a view: an in-place op on it would drop FSDP's hook for the backward pass."""
    is_view = isinstance(output, torch.Tensor) and output.requires_grad and torch_internals.is_view(output)
    return output.clone() if is_view else None
