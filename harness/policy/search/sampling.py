"""A trial's seed and hyperparameters, from the experiment's seed."""

import random
from typing import Any

from harness.config.experiment import ExperimentConfig
from harness.config.problems import KeyPath
from harness.config.sections.hyperparameters import (
    Categorical,
    Const,
    DoubleRange,
    Hyperparameter,
    IntRange,
    LogRange,
    map_leaves,
)
from harness.seeds import derive_seed


def trial_seed(config: ExperimentConfig, trial_index: int) -> int:
    return derive_seed(config.reproducibility.experiment_seed or 0, "trial", trial_index) % 2**31


def sample_hyperparameters(config: ExperimentConfig, seed: int) -> dict[str, Any]:
    def sample(path: KeyPath, leaf: Hyperparameter) -> Any:
        # A generator for each, so that adding or reordering keys leaves the others' values alone.
        generator = random.Random(derive_seed(seed, "hyperparameter", *path))
        match leaf:
            case Const():
                return leaf.val
            case Categorical():
                return generator.choice(leaf.vals)
            case IntRange():
                return generator.randint(leaf.minval, leaf.maxval)
            case DoubleRange():
                return generator.uniform(leaf.minval, leaf.maxval)
            case LogRange():
                return leaf.base ** generator.uniform(leaf.minval, leaf.maxval)

    return map_leaves(config.hyperparameters, sample)
