"""Keeps the weights that a script has validated, which it may change again before it comes to a checkpoint."""

from collections.abc import Callable

import torch

from harness.checkpoint.format import shards
from harness.checkpoint.restore.report import RestoreReport
from harness.checkpoint.state.names import bare_name, named_parameters
from harness.checkpoint.state.part import Apply, Part
from harness.checkpoint.state.validated_weights import are_equal
from harness.integrations.attachment.weight_sums import WeightSums
from harness.integrations.loop.named_state import NamedState
from harness.system.memory import has_room_for


class ReportedWeights(Part):
    """Holds the weights as they were at this step's validation, where the script has changed them since."""

    per_rank = is_bookkeeping = loads_its_own_tensors = True  # Only rank 0 has to report.

    def __init__(self, state: NamedState, on_loss: Callable[[], None]) -> None:
        """`on_loss` is called as a checkpoint is taken of changed weights that could not be copied."""
        self._state = state
        self._on_loss = on_loss
        self._sums: WeightSums | None = None
        self._copies: dict[str, torch.Tensor] = {}

    def begin_step(self) -> None:
        self._copies, self._sums = {}, None

    def note_validation(self, may_be_saved: bool) -> None:
        live = self._live() if may_be_saved else {}
        is_whole = not any(map(shards.is_sharded, live.values()))  # Otherwise this rank has only its own shards.
        can_copy = live and is_whole and has_room_for(sum(each.numel() * each.itemsize for each in live.values()))
        self._copies = {name: each.detach().to("cpu", copy=True) for name, each in live.items()} if can_copy else {}
        self._sums = WeightSums(live.values()) if live and not can_copy else None

    def _live(self) -> dict[str, torch.Tensor]:
        models = self._state.models
        tensors = {
            n: each for n, each in named_parameters(models, self._state.optimizers).items() if each.requires_grad
        }
        for index, model in enumerate(models):
            tensors |= {f"models/{index}/{bare_name(model, name)}": each for name, each in model.named_buffers()}
        return {name: each for name, each in tensors.items() if not torch.nn.parameter.is_lazy(each)}

    def capture(self) -> dict[str, torch.Tensor]:
        if self._sums is not None and self._sums.have_changed():
            self._on_loss()
        live = self._live() if self._copies else {}
        return {n: copy for n, copy in self._copies.items() if n in live and not are_equal(copy, live[n])}

    def match(self, name: str, saved: object, report: RestoreReport) -> Apply:
        return lambda: None  # Training goes on from the weights after the step.
