"""Optuna's tree-structured Parzen estimator.

Run as a module, this reads the arguments of `suggest` as JSON and prints its result. The scheduler starts it in the
experiment's own Python, which has Optuna.
"""

import json
import sys
from collections.abc import Sequence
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
from harness.garbage import collect_rarely
from harness.policy.search.base import SearchMethod
from harness.records import TrialRecord

_RANDOM_TRIALS = 10  # Optuna's own default


class TpeSearch(SearchMethod):
    sampler_module = __name__
    libraries = ("optuna",)

    def guides_of(self, number: int, trials: Sequence[TrialRecord]) -> list[TrialRecord]:
        """Return the trials that need not run beside this one, so that no sample depends on which ended first."""
        if number < _RANDOM_TRIALS:
            return []
        return [trial for trial in trials if trial.number <= number - self.brackets[0].concurrency]


def suggest(section: dict[str, Any], seed: int, results: list[tuple[dict[str, Any], float]]) -> dict[str, Any]:
    """Return the next hyperparameters, given earlier trials' and their scores, of which the smaller is better."""
    import optuna
    from optuna import distributions as kinds

    searched = ranges(section)

    def distribution(leaf: Any) -> kinds.BaseDistribution:
        if isinstance(leaf, Categorical):  # by index, since Optuna takes no lists or mappings
            return kinds.CategoricalDistribution(range(len(leaf.vals)))
        if isinstance(leaf, LogRange):
            low, high = sorted((leaf.base**leaf.minval, leaf.base**leaf.maxval))
            return kinds.FloatDistribution(max(low, sys.float_info.min), max(high, sys.float_info.min), log=True)
        return (kinds.IntDistribution if isinstance(leaf, IntRange) else kinds.FloatDistribution)(
            leaf.minval, leaf.maxval
        )

    space = {json.dumps(path): distribution(leaf) for path, leaf in searched.items()}
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed % 2**32, n_startup_trials=1))
    for hparams, score in results:
        params = {json.dumps(path): _as_param(hparams, path, leaf) for path, leaf in searched.items()}
        study.add_trial(optuna.trial.create_trial(params=params, distributions=space, value=score))
    asked = study.ask(space).params

    def chosen(path: KeyPath, leaf: Hyperparameter) -> Any:
        if isinstance(leaf, Const):
            return leaf.val
        return leaf.vals[asked[json.dumps(path)]] if isinstance(leaf, Categorical) else asked[json.dumps(path)]

    return map_leaves(section, chosen)


def _as_param(value: Any, path: KeyPath, leaf: Hyperparameter) -> Any:
    for step in path:
        value = value[step]
    # Through JSON, where 1 is not true and NaN equals itself.
    return list(map(json.dumps, leaf.vals)).index(json.dumps(value)) if isinstance(leaf, Categorical) else value


if __name__ == "__main__":
    collect_rarely()
    json.dump(suggest(**json.load(sys.stdin)), sys.stdout)
