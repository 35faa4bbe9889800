"""An experiment's hyperparameters as Optuna's distributions and trials."""

import json
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from optuna import distributions
from optuna.trial import FrozenTrial, create_trial

from harness.config.problems import KeyPath
from harness.config.sections.hyperparameters import Categorical, Hyperparameter, IntRange, LogRange, ranges, value_at


def name_of(path: KeyPath) -> str:
    return json.dumps(path)


def space_of(section: Mapping[str, Any]) -> dict[str, distributions.BaseDistribution]:
    return {name_of(path): _distribution(leaf) for path, leaf in ranges(section).items()}


def trials_of(section: Mapping[str, Any], results: Iterable[tuple[dict[str, Any], float]]) -> list[FrozenTrial]:
    """Return a finished trial for each set of hyperparameters with its score, of which the smaller is better."""
    searched, space = ranges(section), space_of(section)
    return [
        create_trial(
            params={name_of(path): _as_param(value_at(hparams, path), leaf) for path, leaf in searched.items()},
            distributions=space,
            value=score,
        )
        for hparams, score in results
    ]


def _distribution(leaf: Any) -> distributions.BaseDistribution:
    if isinstance(leaf, Categorical):  # by index, since Optuna takes no lists or mappings
        return distributions.CategoricalDistribution(range(len(leaf.vals)))
    if isinstance(leaf, LogRange):
        low, high = sorted((leaf.base**leaf.minval, leaf.base**leaf.maxval))
        return distributions.FloatDistribution(max(low, sys.float_info.min), max(high, sys.float_info.min), log=True)
    kind = distributions.IntDistribution if isinstance(leaf, IntRange) else distributions.FloatDistribution
    return kind(leaf.minval, leaf.maxval)


def _as_param(value: Any, leaf: Hyperparameter) -> Any:
    # Through JSON, where 1 is not true and NaN equals itself.
    return list(map(json.dumps, leaf.vals)).index(json.dumps(value)) if isinstance(leaf, Categorical) else value
