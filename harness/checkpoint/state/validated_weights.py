"""The weights that a validation saw, where the checkpoint that belongs to it has other weights to train on."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from harness.checkpoint.format import shards
from harness.checkpoint.restore.report import RestoreReport
from harness.checkpoint.state.models import NamedTensors, loaded_like
from harness.checkpoint.state.part import Apply, Part

VALIDATED_WEIGHTS = "validated_weights"


class ValidatedWeights(Part):
    """Holds a copy of the trained parameters from a validation until the next batch, and nothing at other times."""

    is_bookkeeping = loads_its_own_tensors = True

    def __init__(self, parameters: NamedTensors, last_batch: Callable[[], int]) -> None:
        self._parameters = parameters
        self._last_batch = last_batch
        self._weights: dict[str, torch.Tensor] = {}
        self._taken_after: int | None = None

    def keep(self, weights: dict[str, torch.Tensor]) -> None:
        self._weights, self._taken_after = weights, self._last_batch()

    def capture(self) -> dict[str, torch.Tensor]:
        if self._taken_after != self._last_batch():
            self._weights = {}
        return dict(self._weights)

    def match(self, name: str, saved: Any, report: RestoreReport) -> Apply:
        live = self._parameters()
        return lambda: self.keep({key: loaded_like(live[key], saved[key]) for key in saved if key in live})


def are_equal(copy: torch.Tensor, live: torch.Tensor) -> bool:
    """Return whether a tensor still has the values of its copy, which may be on the host."""
    return torch.equal(*(shards.local(each.detach()).cpu().to_dense() for each in (copy, live)))


def as_validated(parts: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's parts with the validated weights, if it has any, in place of those that training uses."""
    result = dict(parts)
    replacements: dict[str, dict[int, Any]] = {}
    for name, weight in result.pop(VALIDATED_WEIGHTS, {}).items():
        part = next(each for each in result if name.startswith(f"{each}/"))
        if (trained := result[part].get(name.removeprefix(f"{part}/"))) is not None:
            replacements.setdefault(part.partition("/")[0], {})[id(trained)] = weight  # A tied one has several names.
    for part, values in result.items():
        if new := replacements.get(part.partition("/")[0]):
            result[part] = {key: new.get(id(value), value) for key, value in values.items()}
    return result
