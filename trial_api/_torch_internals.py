"""The private names of torch that this project relies on, apart from the keys of stored state dicts.

A name that torch has dropped raises an error which names it, so a rename never silently changes what a trial computes.
Functions and classes are looked up on import, and attributes by `check_torch` and `check_fsdp` as a trial starts.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.data import DataLoader

from trial_api._errors import TrialError

_Value = TypeVar("_Value")


def _require(owner: object, name: str) -> Any:
    try:
        return operator.attrgetter(name)(owner)
    except AttributeError:
        raise TrialError(
            f"torch {torch.__version__} has no {getattr(owner, '__name__', type(owner).__name__)}.{name}, a private "
            "name that trial-harness relies on. Upgrade trial-harness, or install an earlier torch."
        ) from None


@dataclass(frozen=True)
class _Attribute(Generic[_Value]):
    """A private attribute. Call it with an object to read it from that object."""

    name: str
    make_sample: Callable[[], object] | None = None  # None if an object that has it is too costly to make

    def __call__(self, owner: object) -> _Value:
        value: _Value = _require(owner, self.name)
        return value

    def replace(self, owner: object, value: _Value) -> None:
        self(owner)  # setting an attribute that torch has renamed would succeed, and have no effect
        setattr(owner, self.name, value)


class _SampleOptimizer(torch.optim.Optimizer):
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Do nothing, since torch's method imports the compiler, which takes seconds."""


BatchNorm = _require(torch, "nn.modules.batchnorm._BatchNorm")
Loss = _require(torch, "nn.modules.loss._Loss")
autograd_engine = _require(torch, "autograd.Variable._execution_engine")
current_graph_task = _require(torch, "_C._current_graph_task_id")  # -1 outside a backward pass
default_store = _require(torch, "distributed.distributed_c10d._get_default_store")
foreach_norm = _require(torch, "_foreach_norm")
unscale_and_find_overflow = _require(torch, "_amp_foreach_non_finite_check_and_unscale_")
is_view = _require(torch, "Tensor._is_view")
sparse_indices = _require(torch, "Tensor._indices")  # the public methods refuse a tensor that is not coalesced
sparse_values = _require(torch, "Tensor._values")

COMPILED_CHILD = "_orig_mod"  # the child in which `torch.compile` keeps the original module
OPTIMIZER_HOOK_TABLES = tuple(name for name in vars(_SampleOptimizer([{}], {})) if name.endswith("_hooks"))
LIST_OPERATION_PREFIXES = ("_foreach_", "_fused_", "_amp_foreach_")

# Unlike a module's public iterators, these three include entries that are None, and can be assigned to.
own_parameters = _Attribute[dict[str, Any]]("_parameters", Module)
own_buffers = _Attribute[dict[str, Any]]("_buffers", Module)
own_children = _Attribute[dict[str, Module | None]]("_modules", Module)
non_persistent_buffer_names = _Attribute[set[str]]("_non_persistent_buffers_set", Module)
move_tensors = _Attribute[object]("_apply", Module)  # `to` calls it, and a module with further tensors overrides it
state_dict_hooks = _Attribute[dict[int, Any]]("_state_dict_hooks", Module)
save_to_state_dict = _Attribute[object]("_save_to_state_dict", Module)
layer_versions = _Attribute[Any]("_metadata", lambda: Module().state_dict())  # absent from a hand-made state dict
step_pre_hooks = _Attribute[Any]("_optimizer_step_pre_hooks", lambda: _SampleOptimizer([{}], {}))
step_post_hooks = _Attribute[Any]("_optimizer_step_post_hooks", lambda: _SampleOptimizer([{}], {}))
backward_hooks = _Attribute[Any]("_backward_hooks", lambda: Tensor)
post_accumulate_grad_hooks = _Attribute[Any]("_post_accumulate_grad_hooks", lambda: Tensor)
write_count = _Attribute[int]("_version", lambda: Tensor)  # A write through `.data` is not counted.
module_hooks = [
    _Attribute[dict[int, Any]](name, Module)
    for name in ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
]
loader_iterator_factory = _Attribute[object]("_get_iterator", lambda: DataLoader)
persistent_iterator = _Attribute[object]("_iterator", lambda: DataLoader(torch.utils.data.Dataset()))
rnn_weight_references = _Attribute[list[Any]]("_flat_weight_refs")
zero_owners = _Attribute[dict[Tensor, int]]("_param_to_rank")
tensorboard_file_writer = _Attribute[Callable[[], Any]]("_get_file_writer")  # which reopens a closed one
list_shard_chunks = _Attribute[Callable[[], list[Any]]]("__create_chunk_list__")


def check_torch() -> None:
    for attribute in globals().values():
        if isinstance(attribute, _Attribute) and attribute.make_sample is not None:
            attribute(attribute.make_sample())


def set_allocator_settings(settings: str) -> None:
    older = "_C._cuda_cudaCachingAllocator_set_allocator_settings"  # torch 2.9 has only this one
    name = "_C._accelerator_setAllocatorSettings"
    _require(torch, name if hasattr(torch._C, name.removeprefix("_C.")) else older)(settings)


class _ReducerWithFixedBuckets:
    def __init__(self, reducer: object) -> None:
        _require(reducer, "_rebuild_buckets")
        self._reducer = reducer

    def _rebuild_buckets(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reducer, name)


def keep_ddp_buckets(ddp: Any) -> None:
    """Stop DDP from regrouping its gradients after a process's first step, which changes the order of their sums."""
    ddp.reducer = _ReducerWithFixedBuckets(_require(ddp, "reducer"))


def optimizers_in_backward(parameter: Tensor) -> list[torch.optim.Optimizer]:
    """Return the optimizers that `_apply_optimizer_in_backward` has attached. Other parameters lack the attribute."""
    return list(vars(parameter).get("_in_backward_optimizers", ()))


def check_fsdp(module: Any) -> None:
    """Check the names that are read from a module to which `fully_shard` was applied."""
    for group in _fsdp_groups(module):
        _require(group, "_post_forward_indices")
    for parameter in fsdp_parameters(module):
        parameter.pending_gradient()


class FsdpParameter:
    """FSDP's record of one parameter, which is the only way to a gradient that is not yet reduced."""

    def __init__(self, record: Any) -> None:
        self._record = record
        self.sharded: Tensor = _require(record, "sharded_param")

    def pending_gradient(self) -> Tensor | None:
        accumulated: Tensor | None = _require(self._record, "unsharded_accumulated_grad")
        gathered = self._gathered()
        return gathered.grad if accumulated is None and gathered is not None else accumulated

    def set_pending_gradient(self, gradient: Tensor | None) -> None:
        self._record.unsharded_accumulated_grad = None if gradient is None else gradient.to(self._record.device)
        if (gathered := self._gathered()) is not None:
            gathered.grad = None

    def _gathered(self) -> Tensor | None:
        # The property raises AttributeError until the first gather, so only the class can tell that from a rename.
        _require(type(self._record), "unsharded_param")
        return getattr(self._record, "unsharded_param", None)


def fsdp_parameters(module: Module) -> list[FsdpParameter]:
    return [FsdpParameter(record) for group in _fsdp_groups(module) for record in _require(group, "fsdp_params")]


def forget_fsdp_forward_order(module: Module) -> None:
    """Forget the order of the forward passes so far, by which FSDP would prefetch in the next backward pass."""
    for group in _fsdp_groups(module):
        if indices := _require(group, "_post_forward_indices"):
            indices.clear()
            _require(group, "comm_ctx.post_forward_order").clear()


def _fsdp_groups(module: Module) -> list[Any]:
    state = _require(module, "_get_fsdp_state")()
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    group = _require(state, "_fsdp_param_group")  # torch 2.9 has at most one
    return [] if group is None else [group]
