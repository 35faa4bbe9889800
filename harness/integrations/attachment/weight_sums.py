"""Tells cheaply whether weights have changed, where no copy of them is kept."""

from collections.abc import Iterable

import torch

from harness.checkpoint.format import shards


class WeightSums:
    """Holds the sum of this rank's values of each tensor, on its device."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._tensors = [each for each in tensors if not torch.nn.parameter.is_lazy(each)]
        self._sums = self._take()

    def _take(self) -> list[torch.Tensor]:
        return [shards.local(each.detach()).sum(dtype=torch.float32) for each in self._tensors]

    def have_changed(self) -> bool:
        return not all(map(torch.equal, self._sums, self._take()))
