"""The points of a grid search, each found from its number without listing the others."""

import math
from fractions import Fraction
from typing import Any

from harness.config.problems import KeyPath
from harness.config.sections.hyperparameters import (
    Categorical,
    Const,
    Hyperparameter,
    IntRange,
    LogRange,
    map_leaves,
    ranges,
)
from harness.policy.search.base import SearchMethod


def _count(leaf: Hyperparameter) -> int:
    if isinstance(leaf, Const | Categorical):
        return 1 if isinstance(leaf, Const) else len(leaf.vals)
    return min(leaf.count or 1, leaf.maxval - leaf.minval + 1) if isinstance(leaf, IntRange) else leaf.count or 1


def _value(leaf: Hyperparameter, index: int) -> Any:
    if isinstance(leaf, Const | Categorical):
        return leaf.val if isinstance(leaf, Const) else leaf.vals[index]
    low, high = Fraction(str(leaf.minval)), Fraction(str(leaf.maxval))  # so that 0.1 to 0.5 passes through 0.3
    point = low + (high - low) * (Fraction(index, _count(leaf) - 1) if _count(leaf) > 1 else Fraction(1, 2))
    if isinstance(leaf, IntRange):
        return int(abs(point) + Fraction(1, 2)) * (1 if point >= 0 else -1)  # halves go away from zero
    return leaf.base ** float(point) if isinstance(leaf, LogRange) else float(point)


class GridSearch(SearchMethod):
    draws_samples = False

    def _counts(self) -> dict[KeyPath, int]:
        return {path: _count(leaf) for path, leaf in ranges(self.config.hyperparameters).items()}

    def sample_count(self) -> int:
        return math.prod(self._counts().values())

    def hyperparameters(self, sample: int, seed: int) -> dict[str, Any]:
        """Return that point of the grid. The last hyperparameter changes fastest."""
        indices = {}
        for path, count in reversed(self._counts().items()):
            sample, indices[path] = divmod(sample, count)
        return map_leaves(self.config.hyperparameters, lambda path, leaf: _value(leaf, indices.get(path, 0)))
