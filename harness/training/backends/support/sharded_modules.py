"""The modules of a trial that `fully_shard` was applied to, by the backend or by the trial."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.nn import Module

from harness.checkpoint.format import shards
from harness.checkpoint.restore.report import RestoreReport
from harness.checkpoint.state.models import NamedTensors
from harness.checkpoint.state.part import Apply, Part
from harness.ranks import Ranks


@dataclass(frozen=True)
class _Unit:
    """A module whose own weights are gathered together."""

    module: Any
    depth: int
    owner: Module  # of one of those weights
    key: str
    shard: torch.Tensor

    @property
    def is_gathered(self) -> bool:
        return self.owner._parameters[self.key] is not self.shard


class ShardedModules:
    def __init__(self, roots: Sequence[Module], ranks: Ranks) -> None:
        self._ranks = ranks
        self._depths: dict[Any, int] = {}
        for path, layer in (named for root in roots for named in root.named_modules()):
            if isinstance(layer, FSDPModule):
                self._depths[layer] = max(self._depths.get(layer, 0), path.count(".") + bool(path))
        self._roots = roots
        self._has_tensors = bool(self.parameters())

    def __bool__(self) -> bool:
        return self._has_tensors or bool(self._depths)

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for root in self._roots for parameter in root.parameters() if shards.is_sharded(parameter)]

    def reshard(self) -> None:
        """A module that had a forward pass and no backward one may still show its gathered weights."""
        for module in self._depths:
            module.reshard()

    def set_communicates(self, communicates: bool) -> None:
        for module in self._depths:
            module.set_requires_gradient_sync(communicates, recurse=False)

    def parameter_states(self) -> Iterator[Any]:
        """FSDP's own record of each parameter. It has no public way to gradients that are not yet reduced."""
        return (state for group in self._groups() for state in group.fsdp_params)

    def _groups(self) -> Iterator[Any]:
        for state in dict.fromkeys(module._get_fsdp_state() for module in self._depths):
            groups = getattr(state, "_fsdp_param_groups", None)
            yield from filter(None, [state._fsdp_param_group] if groups is None else groups)

    def pending_gradients(self, parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        wanted = set(parameters)
        pending = (_pending_gradient(state) for state in self.parameter_states() if state.sharded_param in wanted)
        return [gradient for gradient in pending if gradient is not None]

    @torch.no_grad()
    def reduce_pending(self) -> None:
        """A collective. FSDP reduces a model's accumulated gradients only in that model's own backward pass."""
        for state in self.parameter_states():
            if (pending := _pending_gradient(state)) is None:
                continue
            state.unsharded_accumulated_grad = None
            if hasattr(state, "_unsharded_param"):
                state._unsharded_param.grad = None
            mean, parameter = shards.whole(pending).float() / self._ranks.size, state.sharded_param
            dist.all_reduce(mean)
            gradient = shards.sharded_like(parameter, mean.to(parameter.dtype))
            parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient

    @contextlib.contextmanager
    def gathering_on_demand(self) -> Iterator[None]:
        """Gathering weights takes every rank. Inside, one that needs them asks, and the others join in.

        So a rank with fewer batches evaluates no padding, and one that generates a longer text leaves none behind.
        """
        self.reshard()
        units = [unit for module, depth in self._depths.items() if (unit := _unit(module, depth))]
        if not units or self._ranks.size == 1:
            yield
            return
        with contextlib.ExitStack() as stack:
            for index, unit in enumerate(units):
                _around_calls(unit.module, functools.partial(self._take_turns, units, index), stack)
            yield
        self.reshard()
        self._take_turns(units, None)
        # The next backward pass would gather ahead what was called last, which differs between the ranks.
        for group in self._groups():
            group._post_forward_indices.clear()
            getattr(group.comm_ctx, "post_forward_order", []).clear()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _take_turns(self, units: Sequence[_Unit], wanted: int | None) -> None:
        """Returns when the next gather is of the unit `wanted`, or if that is None, when no rank wants any."""
        if wanted is not None and units[wanted].is_gathered:
            return
        while asked := [index for index in self._ranks.allgather(wanted) if index is not None]:
            # A rank holds only the units around the one that it wants, so none holds the deepest.
            turn = max(asked, key=lambda index: (units[index].depth, -index))
            if turn == wanted:
                return
            units[turn].module.unshard()
            units[turn].module.reshard()


def _pending_gradient(state: Any) -> torch.Tensor | None:
    gathered = getattr(state, "_unsharded_param", None)
    candidates = state.unsharded_accumulated_grad, None if gathered is None else gathered.grad
    return next((gradient for gradient in candidates if gradient is not None), None)


def _unit(module: Module, depth: int) -> _Unit | None:
    pending = [module]
    while pending:
        layer = pending.pop()
        for key, parameter in layer._parameters.items():
            if parameter is not None and shards.is_sharded(parameter):
                return _Unit(module, depth, layer, key, parameter)
        pending += [child for child in layer.children() if not isinstance(child, FSDPModule)]
    return None


def _around_calls(module: Any, before: Callable[[], None], stack: contextlib.ExitStack) -> None:
    """Until `stack` is closed, `before` precedes each call that gathers the module, which is resharded after it."""
    stack.enter_context(module.register_forward_pre_hook(lambda *_: before(), prepend=True))
    stack.enter_context(module.register_forward_hook(lambda *_: module.reshard()))

    def call(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before()
        result = method(*args, **kwargs)
        module.reshard()
        return result

    for name, method in list(vars(module).items()):  # as `register_fsdp_forward_method` leaves them
        if isinstance(method, types.MethodType) and "_get_fsdp_state" in method.__func__.__code__.co_names:
            stack.callback(setattr, module, name, method)
            setattr(module, name, functools.partial(call, method))


class PendingGradients(Part):
    """Between the batches of one optimizer step, FSDP keeps each rank's whole gradients to itself."""

    per_rank = is_bookkeeping = True

    def __init__(self, modules: ShardedModules, parameters: NamedTensors) -> None:
        self._modules = modules
        self._parameters = parameters

    def _states(self) -> dict[str, Any]:
        names = {parameter: name for name, parameter in self._parameters().items()}
        return {names[s.sharded_param]: s for s in self._modules.parameter_states() if s.sharded_param in names}

    def capture(self) -> dict[str, torch.Tensor]:
        pending = {name: _pending_gradient(state) for name, state in self._states().items()}
        return {name: gradient for name, gradient in pending.items() if gradient is not None}

    def match(self, name: str, saved: Any, report: RestoreReport) -> Apply:
        states = self._states()
        report.unused += [f"{name}/{key}" for key in saved if key not in states]

        def apply() -> None:
            for key in saved.keys() & states.keys():
                states[key].unsharded_accumulated_grad = saved[key].to(states[key].device)

        return apply
