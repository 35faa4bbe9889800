"""Makes master weights and other copies of a model's weights follow the weights that another trial's checkpoint brings.

A copy that kept the values with which it was built would overwrite the restored weights in the first step.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import Module

from harness.checkpoint.format.lazy_tensor import StoredTensor
from harness.checkpoint.restore.report import Mismatch, MismatchKind, RestoreReport
from harness.checkpoint.state.copies.search import Holders, held_tensors, weights_of
from harness.checkpoint.state.copies.sources import Sample, find_sources
from harness.checkpoint.state.part import Apply, Part
from harness.text import abbreviate

WEIGHT_COPIES = "weight_copies"
_UNDECIDED = (
    "it is built as a copy of a weight, and several weights are built with those values. "
    "Keep the copies in the model's order, or in a dict whose keys are the parameters or their names."
)


class WeightCopies(Part):
    """The tensors that a trial builds as copies of its models' weights.

    It is applied after the models and before the other parts, which overwrite the copies that they have values for.
    It saves the copies that have followed and belong to no other part, since a resume would build them as at first.
    """

    is_bookkeeping = loads_its_own_tensors = True

    def __init__(
        self,
        models: Sequence[Module],
        holders: Callable[[], Holders],
        samples: Callable[[Sequence[torch.Tensor]], list[Sample]],
    ) -> None:
        self._models = {f"models/{index}": model for index, model in enumerate(models)}
        self._holders = holders
        self._samples = samples
        self._paths: list[str] = []

    def _by_path(self) -> dict[str, torch.Tensor]:
        held = held_tensors(self._holders(), {}, self._models, enters_modules=True)
        return {each.path: each.tensor for each in held if not each.is_saved}

    def capture(self) -> dict[str, torch.Tensor]:
        live = self._by_path() if self._paths else {}
        return {path: live[path].detach() for path in self._paths if path in live}

    def match(self, name: str, saved: Any, report: RestoreReport) -> Apply:
        if not report.is_same_trial:
            return self.match_nothing(report)
        live = self._by_path() if saved else {}
        paths = [path for path in saved if path in live and tuple(live[path].shape) == tuple(saved[path].shape)]
        report.unused += [f"{name}/{path}" for path in saved if path not in paths]

        def apply() -> None:
            self._paths = paths
            for path in paths:
                if isinstance(saved[path], StoredTensor):
                    saved[path].read_into(live[path].detach())
                else:
                    live[path].detach().copy_(saved[path])

        return apply

    def match_nothing(self, report: RestoreReport) -> Apply:
        if report.is_same_trial:
            return lambda: None
        restored = {name: model for name, model in self._models.items() if name in report.restored}
        others = {name: model for name, model in self._models.items() if name not in restored}
        # A module that a run did not save, and goes on without, was a constant of that run, such as a reference model.
        begins_anew = report.is_a_warm_start or report.is_weights_only
        held = held_tensors(holders := self._holders(), others, restored, enters_modules=begins_anew)
        sources, undecided = find_sources(held, weights_of(restored), holders.optimizers, self._samples)
        for each in undecided:
            report.mismatches.append(Mismatch(MismatchKind.MISSING, each.path, "-", "a copy of a weight", _UNDECIDED))
        if labels := dict.fromkeys(each.collection for each in sources):
            report.adapted.append(
                "These are built as copies of weights, so they take the restored weights unless the checkpoint has "
                f"values for them: {abbreviate(list(labels), 4)}."
            )

        def apply() -> None:
            self._paths = [each.path for each in sources if not each.is_saved]
            for each, source in sources.items():
                each.tensor.detach().copy_(source.detach())

        return apply
