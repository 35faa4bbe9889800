"""Keeps weights that have turned NaN or infinite out of checkpoints, where they would replace the last good ones."""

from collections.abc import Sequence

import torch

from harness.checkpoint.format import shards
from harness.protocol.faults import Fault
from harness.ranks import Ranks
from harness.text import abbreviate
from harness.training.reporting.failures import NotFinite


class FiniteWeights:
    def __init__(self, models: Sequence[torch.nn.Module], ranks: Ranks) -> None:
        self._models = models
        self._ranks = ranks
        self._tolerated = self._own_defects()  # A model may be built with infinities on purpose.

    def check(self, steps: int) -> None:
        """Raise NotFinite on every rank unless the trained weights are sound."""
        if names := sorted(set().union(*self._ranks.allgather(self._own_defects() - self._tolerated))):
            raise NotFinite(
                f"The trial diverged within {steps} batches: {abbreviate(names)} is not finite. "
                "Lower the learning rate, or clip the gradients.",
                Fault("diverged", steps),
            )

    def _own_defects(self) -> set[str]:
        named = (item for model in self._models for item in model.named_parameters())
        trained = ((name, each) for name, each in named if each.requires_grad and not _has_no_values(each))
        return {name for name, each in trained if not shards.local(each.detach()).isfinite().all()}


def _has_no_values(parameter: torch.Tensor) -> bool:
    return torch.nn.parameter.is_lazy(parameter) or parameter.is_meta
