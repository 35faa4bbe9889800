"""Decides when the gradients of replicated parameters are averaged over the ranks. Each backend implements how.

Every backward pass of a step's last batch averages all gradients, whichever call of the trial produced them. That is
safe because averaging twice changes nothing. If the trial has gradient hooks, the passes of every batch do so.
"""

import abc
import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from harness.ranks import Ranks
from harness.training.backends.support import replicas
from harness.training.backends.support.gradient_hooks import (
    USE_A_LATE_HOOK,
    GradientHooks,
    refuse_optimizers_in_backward,
)
from trial_api import TrialError
from trial_api._runtime import master_of, parameters_of, torch_internals


class GradientAverager(abc.ABC):
    def __init__(self, ranks: Ranks, compresses: bool) -> None:
        self._ranks = ranks
        self._compresses_by_default = compresses
        self._compression: dict[torch.Tensor, bool] = {}
        self._models: Sequence[nn.Module] = ()
        self._optimizers: Sequence[torch.optim.Optimizer] = ()
        self._in_models: list[torch.Tensor] = []
        self._hooked: set[torch.Tensor] = set()
        self._hooks = GradientHooks(ranks)
        self._is_active = self._communicates = self._is_busy = self._is_queued = self._may_overlap = False
        self._averaged: dict[torch.Tensor, weakref.ref[torch.Tensor] | None] = {}  # in this batch, with the result

    @abc.abstractmethod
    def _exchange(self, parameters: list[torch.Tensor]) -> None:
        """Average the gradients, as a collective. One stays None only if no rank has it."""

    def set_compression(self, parameters: Iterable[torch.Tensor], compresses: bool) -> None:
        self._compression |= dict.fromkeys(parameters, compresses)

    def adopt(
        self, models: Sequence[nn.Module], optimizers: Sequence[torch.optim.Optimizer], may_overlap: bool
    ) -> None:
        self._models, self._optimizers = models, optimizers
        weights = [weight for model in models for weight in model.parameters()]
        self._in_models = [master_of(weight) for weight in weights]
        self._is_active = self._ranks.size > 1
        # A master's gradient does not come from autograd, so nothing tells when it is there.
        self._may_overlap = may_overlap and all(master_of(weight) is weight for weight in weights)
        if self._is_active:
            refuse_optimizers_in_backward([*weights, *parameters_of(*optimizers)])
        for parameter in self._parameters():
            self._add_hook(parameter)

    def begin_batch(self, communicates: bool) -> None:
        self._communicates = self._is_active and (self._hooks.hold_back() or communicates)
        self._averaged.clear()

    def end_batch(self) -> None:
        self._communicates = False  # a backward pass in a validation or a hook is not averaged
        self._hooks.are_held_back = False

    def backward(
        self, loss: torch.Tensor, gradient: torch.Tensor | None, retain_graph: bool, create_graph: bool
    ) -> None:
        due = self._due_in_this_pass()
        with self._busy():
            self._backward(due, loss, gradient, retain_graph, create_graph)
        self._run_hooks()

    def _run_hooks(self) -> None:
        if self._hooks.are_held_back:
            self._hooks.run(self._parameters())

    def _backward(self, due: list[torch.Tensor], loss: torch.Tensor, *options: Any) -> None:
        loss.backward(*options)
        self._average(due)

    def ensure_averaged(self, parameters: Sequence[torch.Tensor]) -> None:
        """Average, before a step, the gradients that no backward pass has averaged, such as those set by hand."""
        if not self._is_active:
            return
        live = [p for p in parameters if (p.requires_grad or p.grad is not None) and self._is_replica(p)]
        if live and torch_internals.current_graph_task() != -1 and not self._hooks.are_running:
            raise TrialError(
                "An optimizer was stepped inside a backward pass, before the gradients were averaged over the "
                f"{self._ranks.size} ranks. {USE_A_LATE_HOOK}"
            )
        if not all(self._is_averaged(parameter) for parameter in live):
            with self._busy(), _requiring_grad(live):
                self._average(live)

    def _is_averaged(self, parameter: torch.Tensor) -> bool:
        if parameter not in self._averaged:
            return False
        averaged = self._averaged[parameter]
        return parameter.grad is None or (averaged is not None and averaged() is parameter.grad)

    def _parameters(self) -> list[torch.Tensor]:
        candidates = dict.fromkeys((*self._in_models, *parameters_of(*self._optimizers)))
        return [p for p in candidates if self._is_replica(p) and (p.is_floating_point() or p.is_complex())]

    def _is_replica(self, parameter: torch.Tensor) -> bool:
        return parameter in self._hooked or replicas.is_replica(parameter)  # The first is quicker to tell.

    def _due_in_this_pass(self) -> list[torch.Tensor]:
        return [parameter for parameter in self._parameters() if parameter.requires_grad] if self._communicates else []

    def _compresses(self, parameter: torch.Tensor) -> bool:
        return self._compression.get(parameter, self._compresses_by_default)

    def _sparse_weights(self) -> list[torch.Tensor]:
        layers = (layer for model in self._models for layer in model.modules())
        tables = (layer for layer in layers if isinstance(layer, nn.Embedding | nn.EmbeddingBag))
        return list(dict.fromkeys(master_of(table.weight) for table in tables if table.sparse))

    def _average(self, parameters: list[torch.Tensor]) -> None:
        if late := [parameter for parameter in parameters if parameter not in self._hooked]:
            replicas.make_equal(late, self._ranks)  # lazy layers, which each rank has filled from its own generator
            for parameter in late:
                self._add_hook(parameter)
        if parameters:
            self._exchange(parameters)
            self._note_averaged(parameters)

    def _note_averaged(self, parameters: list[torch.Tensor]) -> None:
        self._averaged |= {p: None if p.grad is None else weakref.ref(p.grad) for p in parameters}

    def _add_hook(self, parameter: torch.Tensor) -> None:
        self._hooked.add(parameter)
        if self._is_active:
            with _requiring_grad([parameter]):
                self._hooks.add_own(parameter, self._on_gradient)

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        if not (self._is_busy or self._is_queued):  # the trial has called `loss.backward()` itself
            self._is_queued = True
            torch_internals.autograd_engine.queue_callback(self._after_direct_backward)

    def _after_direct_backward(self) -> None:
        self._is_queued = False
        with self._busy():
            self._average(self._due_in_this_pass())
        self._run_hooks()

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        self._is_busy = True
        try:
            yield
        finally:
            self._is_busy = False


@contextlib.contextmanager
def _requiring_grad(parameters: Sequence[torch.Tensor]) -> Iterator[None]:
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]
    for parameter in frozen:
        parameter.requires_grad = True
    yield
    for parameter in frozen:
        parameter.requires_grad = False
