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
    map_leaves,
)
from harness.policy.search.base import SearchMethod
from harness.records import TrialRecord
from harness.system.garbage import collect_rarely

_RANDOM_TRIALS = 10  # Optuna's own default


class TpeSearch(SearchMethod):
    sampler_module = __name__
    libraries = ("optuna",)

    def guides_of(self, number: int, trials: Sequence[TrialRecord]) -> list[TrialRecord]:
        """Return the trials that need not run beside this one, so that no sample depends on which ended first."""
        repeats = self.config.searcher.repeats
        if number < _RANDOM_TRIALS * repeats or number % repeats:  # A repeat takes its sample's first trial's.
            return []
        last_sample = (number - self.brackets[0].concurrency) // repeats
        return [trial for trial in trials if trial.number // repeats <= last_sample]


def suggest(section: dict[str, Any], seed: int, results: list[tuple[dict[str, Any], float]]) -> dict[str, Any]:
    """Return the next hyperparameters, given earlier trials' and their scores, of which the smaller is better."""
    import optuna

    from harness.policy.search.optuna_space import name_of, space_of, trials_of

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed % 2**32, n_startup_trials=1))
    study.add_trials(trials_of(section, results))
    asked = study.ask(space_of(section)).params

    def chosen(path: KeyPath, leaf: Hyperparameter) -> Any:
        if isinstance(leaf, Const):
            return leaf.val
        return leaf.vals[asked[name_of(path)]] if isinstance(leaf, Categorical) else asked[name_of(path)]

    return map_leaves(section, chosen)


if __name__ == "__main__":
    collect_rarely()
    json.dump(suggest(**json.load(sys.stdin)), sys.stdout)
