"""Keeps the weights that a script validates at the top of a step, since their checkpoint has to follow that step."""

import torch

from harness.checkpoint.format import shards
from harness.checkpoint.restore.report import RestoreReport
from harness.checkpoint.state.names import bare_name, named_parameters
from harness.checkpoint.state.part import Apply, Part
from harness.integrations.loop.named_state import NamedState
from trial_api._runtime import parameters_of, torch_internals


class ReportedWeights(Part):
    """Holds the weights as they were at this step's validation, where the rest of the step has changed them."""

    per_rank = is_bookkeeping = loads_its_own_tensors = True  # Only rank 0 has to report.

    def __init__(self, state: NamedState) -> None:
        self._state = state
        self._copies: dict[str, torch.Tensor] = {}
        # One weight of each optimizer tells whether that has stepped, which spares a copy after the step.
        trained = (parameters_of(optimizer) for optimizer in state.optimizers)
        self._probes = [next((each for each in own if each.requires_grad), own[0]) for own in trained if own]
        self._writes: list[int] = []

    def begin_step(self) -> None:
        self._copies, self._writes = {}, list(map(torch_internals.write_count, self._probes))

    def note_validation(self, may_be_saved: bool) -> None:
        self._copies = {}
        writes = zip(map(torch_internals.write_count, self._probes), self._writes, strict=False)
        has_stepped = bool(self._probes) and all(now != before for now, before in writes)
        if may_be_saved and not has_stepped:
            live = self._live()
            if not any(map(shards.is_sharded, live.values())):  # This rank would have only its own shards.
                self._copies = {name: tensor.detach().to("cpu", copy=True) for name, tensor in live.items()}

    def _live(self) -> dict[str, torch.Tensor]:
        models = self._state.models
        tensors = {
            n: each for n, each in named_parameters(models, self._state.optimizers).items() if each.requires_grad
        }
        for index, model in enumerate(models):
            tensors |= {f"models/{index}/{bare_name(model, name)}": each for name, each in model.named_buffers()}
        return {name: each for name, each in tensors.items() if not torch.nn.parameter.is_lazy(each)}

    def capture(self) -> dict[str, torch.Tensor]:
        live = self._live() if self._copies else {}
        return {n: copy for n, copy in self._copies.items() if n in live and not _are_equal(copy, live[n])}

    def match(self, name: str, saved: object, report: RestoreReport) -> Apply:
        return lambda: None  # Training goes on from the weights after the step.


def _are_equal(copy: torch.Tensor, live: torch.Tensor) -> bool:
    return torch.equal(copy.to_dense(), live.detach().cpu().to_dense())
