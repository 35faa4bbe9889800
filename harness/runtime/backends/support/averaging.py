"""Averages the gradients of replicated parameters over the ranks, with torch's `DistributedDataParallel`.

DDP is not put around the trial's model, where it would miss every gradient that does not come through one call of
`forward`: a layer called directly, a thawed layer, a parameter outside the model. It goes around a module that only
lists the parameters, and is armed for each backward pass. Averaging twice changes nothing, which all this relies on.
"""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from harness.ranks import Ranks
from harness.runtime.backends.support import replicas

_ENGINES_KEPT = 4  # a GAN thaws one network and then the other in every batch


class GradientAverager:
    def __init__(self, ranks: Ranks, compresses: bool) -> None:
        self._ranks = ranks
        self._compresses_by_default = compresses
        self._compresses: dict[torch.Tensor, bool] = {}
        self._models: Sequence[nn.Module] = ()
        self._optimizers: Sequence[torch.optim.Optimizer] = ()
        self._in_models: list[torch.Tensor] = []
        self._engines: dict[tuple[int, ...], _Engine] = {}
        self._watched: set[torch.Tensor] = set()
        self._is_active = self._communicates = self._is_busy = self._is_queued = False
        self._may_overlap = False
        self._received: set[torch.Tensor] = set()  # the parameters that this pass has given a gradient
        self._averaged: dict[torch.Tensor, weakref.ref[torch.Tensor] | None] = {}  # their gradients, in this batch

    def set_compression(self, parameters: Iterable[torch.Tensor], compresses: bool) -> None:
        self._compresses |= dict.fromkeys(parameters, compresses)

    def adopt(
        self, models: Sequence[nn.Module], optimizers: Sequence[torch.optim.Optimizer], may_overlap: bool
    ) -> None:
        self._models, self._optimizers = models, optimizers
        self._in_models = [parameter for model in models for parameter in model.parameters()]
        self._is_active = self._ranks.size > 1
        self._may_overlap = may_overlap
        for parameter in self._parameters():
            self._watch(parameter)

    def begin_batch(self, communicates: bool) -> None:
        self._communicates = communicates and self._is_active
        self._averaged.clear()

    def end_batch(self) -> None:
        """A backward pass in a validation or a hook is one rank's own business."""
        self._communicates = False
        for engine in self._engines.values():
            engine.has_seen_a_batch |= engine.was_watched

    def backward(
        self, loss: torch.Tensor, gradient: torch.Tensor | None, retain_graph: bool, create_graph: bool
    ) -> None:
        trainable = self._trainable() if self._communicates else []
        with self._busy():
            engine = self._engine(trainable) if trainable and self._may_overlap else None
            if engine is not None and engine.has_seen_a_batch and not engine.expects_a_gradient_that_is_gone():
                torch.autograd.backward([loss, engine.arm()], [gradient, None], retain_graph, create_graph)
                self._note_averaged(engine)
                return
            visible = None if engine is None else _leaves_of(loss)
            self._received.clear()
            loss.backward(gradient, retain_graph, create_graph)
            if engine is not None and visible is not None:
                # Reentrant activation checkpointing hides layers, and DDP would give them up for unused.
                self._may_overlap, engine.was_watched = self._received <= visible, True
            self._note_plain_pass()
            self._average(trainable)

    def ensure_averaged(self, parameters: Sequence[torch.Tensor]) -> None:
        """Before a step, for gradients that no backward pass of this batch has averaged: those set by hand."""
        if not self._is_active:
            return
        live = [p for p in parameters if (p.requires_grad or p.grad is not None) and replicas.is_replica(p)]
        if not all(self._is_averaged(parameter) for parameter in live):
            with self._busy(), _thawed(live):
                self._average(live)

    def _is_averaged(self, parameter: torch.Tensor) -> bool:
        if parameter not in self._averaged:
            return False
        averaged = self._averaged[parameter]
        return parameter.grad is None or (averaged is not None and averaged() is parameter.grad)

    def _parameters(self) -> list[torch.Tensor]:
        trained = (p for optimizer in self._optimizers for group in optimizer.param_groups for p in group["params"])
        candidates = dict.fromkeys((*self._in_models, *trained))
        return [p for p in candidates if replicas.is_replica(p) and (p.is_floating_point() or p.is_complex())]

    def _trainable(self) -> list[torch.Tensor]:
        return [parameter for parameter in self._parameters() if parameter.requires_grad]

    def _average(self, parameters: list[torch.Tensor]) -> None:
        if parameters:
            engine = self._engine(parameters)
            if engine.expects_a_gradient_that_is_gone():
                del self._engines[engine.key]
                engine = self._engine(parameters)
            with torch.enable_grad():
                engine.arm().backward()
            self._note_averaged(engine)

    def _note_averaged(self, used: "_Engine") -> None:
        self._note_plain_pass()
        used.seen.clear()
        self._averaged |= {p: None if p.grad is None else weakref.ref(p.grad) for p in used.parameters}

    def _note_plain_pass(self) -> None:
        for engine in self._engines.values():
            engine.seen |= {p for p in self._received if p in engine.members}
        self._received.clear()

    def _engine(self, parameters: list[torch.Tensor]) -> "_Engine":
        key = tuple(map(id, parameters))
        if key not in self._engines:
            late = [parameter for parameter in parameters if parameter not in self._watched]
            if late:  # lazy layers, which each rank has filled from its own generator
                replicas.make_equal(late, self._ranks)
            for parameter in late:
                self._watch(parameter)
            if len(self._engines) == _ENGINES_KEPT:
                del self._engines[next(iter(self._engines))]
            compressed = {p for p in parameters if self._compresses.get(p, self._compresses_by_default)}
            self._engines[key] = _Engine(parameters, _sparse_layers(self._models), compressed)
        return self._engines[key]

    def _watch(self, parameter: torch.Tensor) -> None:
        self._watched.add(parameter)
        if self._is_active:
            with _thawed([parameter]):
                parameter.register_post_accumulate_grad_hook(self._on_gradient)

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        self._received.add(parameter)
        if not (self._is_busy or self._is_queued):  # the trial has called `loss.backward()` itself
            self._is_queued = True
            torch.autograd.Variable._execution_engine.queue_callback(self._after_direct_backward)

    def _after_direct_backward(self) -> None:
        self._is_queued = False
        with self._busy():
            self._note_plain_pass()
            self._average(self._trainable() if self._communicates else [])

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        self._is_busy = True
        try:
            yield
        finally:
            self._is_busy = False


class _Engine:
    """DDP for one set of parameters."""

    def __init__(
        self, parameters: list[torch.Tensor], sparse_layers: list[nn.Module], compressed: set[torch.Tensor]
    ) -> None:
        self.parameters = parameters
        self.members = set(parameters)
        self.key = tuple(map(id, parameters))
        self.was_watched = self.has_seen_a_batch = False  # it overlaps with a pass once it has watched a batch's
        self.seen: set[torch.Tensor] = set()  # DDP notes the gradients of passes that it is not armed for, too
        listing = _Listing(parameters, [layer for layer in sparse_layers if layer.weight in self.members])
        # Looking for unused parameters also stops DDP from regrouping its buckets after the first step. That would
        # change the order of the sums, and a resume on three ranks would no longer be exact.
        self._ddp = DistributedDataParallel(listing, init_sync=False, find_unused_parameters=True)
        if compressed:
            self._ddp.register_comm_hook(compressed | {listing.spare}, _compressing_hook)

    def expects_a_gradient_that_is_gone(self) -> bool:
        return any(parameter.grad is None for parameter in self.seen)

    def arm(self) -> torch.Tensor:
        """A root for the backward pass that is to average."""
        with torch.enable_grad():
            root: torch.Tensor = self._ddp()
        return root


class _Listing(nn.Module):
    def __init__(self, parameters: list[torch.Tensor], sparse_layers: list[nn.Module]) -> None:
        super().__init__()
        self._listed = parameters
        self.sparse_layers = nn.ModuleList(sparse_layers)  # DDP tells from the layer that a gradient is sparse
        sparse = set(self.parameters())
        self.dense = nn.Module()
        self.dense._parameters.update({str(i): p for i, p in enumerate(parameters) if p not in sparse})  # type: ignore[misc]
        self.spare = nn.Parameter(parameters[0].new_zeros(1))  # never used, or DDP warns that it has found none such

    def forward(self) -> torch.Tensor:
        root: torch.Tensor = _Touch.apply(*self._listed)  # type: ignore[no-untyped-call]
        return root


class _Touch(torch.autograd.Function):
    """Reaches every parameter and adds nothing, so that DDP takes each gradient as it finds it, or finds none."""

    @staticmethod
    def forward(ctx: Any, *parameters: torch.Tensor) -> torch.Tensor:
        return parameters[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


def _compressing_hook(compressed: set[torch.Tensor], bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    buffer = bucket.buffer()
    compresses = buffer.dtype in (torch.float32, torch.float64) and not buffer.is_sparse
    compresses = compresses and all(parameter in compressed for parameter in bucket.parameters())
    hook = default_hooks.fp16_compress_hook if compresses else default_hooks.allreduce_hook
    return hook(dist.group.WORLD, bucket)  # type: ignore[arg-type]


def _sparse_layers(models: Sequence[nn.Module]) -> list[nn.Module]:
    layers = (layer for model in models for layer in model.modules())
    return [layer for layer in layers if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse]


def _leaves_of(loss: torch.Tensor) -> set[torch.Tensor]:
    seen, pending = {None, loss.grad_fn}, [loss.grad_fn] if loss.grad_fn else []
    while pending:
        fresh = {node for node, _ in pending.pop().next_functions if node is not None and node not in seen}
        seen |= fresh
        pending += fresh
    return {node.variable for node in seen if node is not None and hasattr(node, "variable")}


@contextlib.contextmanager
def _thawed(parameters: Sequence[torch.Tensor]) -> Iterator[None]:
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]
    for parameter in frozen:
        parameter.requires_grad = True
    yield
    for parameter in frozen:
        parameter.requires_grad = False
