"""Which of a search's hyperparameters mattered."""

import bisect

from harness.config.sections.hyperparameters import ranges
from harness.errors import InputError
from harness.policy.search.importance import FEWEST_SAMPLES, importance
from harness.policy.search.samples import standing_of
from harness.records import State
from harness.service.queries.views import Importance
from harness.store.store import Store
from harness.system.libraries import check_installed


def of_experiment(store: Store, experiment_id: int) -> Importance:
    """Return the shares, or why there are none. Only the samples' order counts, so no outlier can dominate."""
    config = store.experiment(experiment_id).config
    samples = [
        sample
        for sample in store.ranked_samples(store.trials(experiment_id), config.searcher)
        if all((t.state is State.COMPLETED and sample.values) or t.has_diverged for t in sample.trials)
    ]
    standings = [standing_of(sample, config.searcher) for sample in samples]
    try:
        _check_can_be_told(len(ranges(config.hyperparameters)), standings)
    except InputError as error:
        return Importance(shares={}, samples=len(samples), unknown_because=str(error))
    places = [bisect.bisect_left(standings, standing) for standing in standings]
    results = [(sample.trials[0].hparams, place) for sample, place in zip(samples, places, strict=True)]
    return Importance(shares=importance(config.hyperparameters, results), samples=len(samples), unknown_because=None)


def _check_can_be_told(varied: int, standings: list[tuple[int, float]]) -> None:
    if varied < 2:
        raise InputError("It takes two or more hyperparameters that vary.")
    if len(standings) < FEWEST_SAMPLES:
        raise InputError(f"It takes {FEWEST_SAMPLES} finished samples, and there are {len(standings)}.")
    if standings[0] == standings[-1]:
        raise InputError("Every sample has the same result.")
    check_installed("optuna", "It")
