"""The search method for each `searcher.name`."""

from harness.config.experiment import ExperimentConfig
from harness.config.sections.brackets import HALVING
from harness.policy.search.base import SearchMethod
from harness.policy.search.grid import GridSearch
from harness.policy.search.halving import SuccessiveHalving
from harness.policy.search.single import SingleTrial
from harness.policy.search.tpe import TpeSearch

_METHODS: dict[str, type[SearchMethod]] = {
    "single": SingleTrial,
    "random": SearchMethod,
    "grid": GridSearch,
    "tpe": TpeSearch,
    **dict.fromkeys(HALVING, SuccessiveHalving),
}


def method_of(config: ExperimentConfig) -> SearchMethod:
    return _METHODS[config.searcher.name](config)
