"""Repeats over seeds, plateaus, and which hyperparameters mattered."""

import collections
import dataclasses
import math
import random

import pytest

from harness.config.sections.brackets import with_the_brackets_of
from harness.policy.search.importance import FEWEST_SAMPLES, importance
from harness.policy.search.samples import rank_samples
from harness.policy.search.sampling import sample_hyperparameters
from harness.records import State
from tests.policy.test_search import Simulation, searching


def test_samples_rank_by_their_mean_and_one_that_lacks_a_seed_or_has_diverged_comes_later():
    simulation = Simulation(searching(name="random", max_trials=5, repeats=2))
    simulation.create()
    trials = [dataclasses.replace(trial, has_diverged=trial.id == 1) for trial in simulation.trials]
    bests = {0: 0.1, 1: 0.1, 2: 0.0, 3: 9.0, 4: 5.0, 5: 3.0, 6: 0.2, 8: math.nan, 9: 0.3}
    ranked = rank_samples(trials, bests, simulation.config.searcher)
    assert [[trial.id for trial in sample.trials] for sample in ranked] == [[5, 4], [2, 3], [6, 7], [9, 8], [0, 1]]
    assert (ranked[0].mean, ranked[0].spread, ranked[2].spread, ranked[3].spread) == (4, math.sqrt(2), None, None)


def run_to_the_end(simulation, chance, result_of):
    while simulation.create() or (ready := list(filter(simulation.progress.is_under_way, simulation.trials))):
        trial = chance.choice(ready)
        simulation.report(trial, result_of(trial))


@pytest.mark.parametrize("seed", range(12))
def test_in_any_order_halving_promotes_whole_samples_by_their_mean(seed):
    chance = random.Random(seed)
    samples, repeats = chance.randint(1, 15), chance.randint(2, 3)
    sizes = {"max_trials": samples, "repeats": repeats, "max_concurrent_trials": chance.randint(1, 5)}
    simulation = Simulation(searching(name="adaptive_asha", divisor=3, stop_once=seed % 4 == 0, **sizes))
    quality = [chance.random() for _ in range(1000)]
    run_to_the_end(simulation, chance, lambda trial: quality[trial.number])
    progress, reached, means = simulation.progress, collections.defaultdict(set), collections.Counter()
    for trial in simulation.trials:
        assert progress.held_at(trial).goes_on is False
        reached[trial.number // repeats].add(progress.standing(trial).entered)
        means[trial.number // repeats] += quality[trial.number]
    assert (len(simulation.trials), len(reached)) == (samples * repeats, samples)
    assert all(len(rungs) == 1 for rungs in reached.values())
    for index, bracket in enumerate(progress.brackets):
        best = min((sample for sample in means if sample % len(progress.brackets) == index), key=means.get)
        assert reached[best] == {len(bracket.rungs)}


def test_a_sample_with_a_failed_repeat_is_not_promoted_on_its_lucky_one():
    simulation = Simulation(searching(name="async_halving", num_rungs=2, divisor=2, max_trials=2, repeats=2))
    simulation.create()
    for trial, result in zip(list(simulation.trials), [0.0, "fail", 5, 6], strict=True):
        simulation.report(trial, result)
    assert [entry.goes_on for entry in simulation.entries] == [False, True, True]


@pytest.mark.parametrize("before", [3, 15, 16, 26])
def test_an_enlarged_search_keeps_its_brackets_and_gets_just_the_trials_asked_for(before):
    chance, config = random.Random(0), searching(name="adaptive_asha", max_trials=before, mode="conservative")
    simulation = Simulation(config)
    rungs = [bracket.rungs for bracket in simulation.progress.brackets]
    for size in range(before, before + 12):
        searcher = with_the_brackets_of(config.searcher, config.searcher.model_copy(update={"max_trials": size}))
        simulation.config = config.model_copy(update={"searcher": searcher})
        run_to_the_end(simulation, chance, lambda _: chance.random())
        simulation.trials = [dataclasses.replace(trial, state=State.COMPLETED) for trial in simulation.trials]
        assert (len(simulation.trials), [bracket.rungs for bracket in simulation.progress.brackets]) == (size, rungs)


@pytest.mark.parametrize(
    ("values", "keys", "has_plateaued"),
    [
        ([3, 3, 2, 2], {}, False),
        ([3, 2, 2, 2], {}, True),
        ([3, math.nan, math.nan], {}, True),
        ([3, 2.95, 2.92], {"min_delta": 0.1}, True),
        ([3, 2.95, 2.85], {"min_delta": 0.1}, False),
        ([3, 2, 1], {"smaller_is_better": False}, True),
        ([3, 3, 3], {"patience": None}, False),
    ],
)
def test_a_plateau_is_that_many_validations_without_a_new_best(values, keys, has_plateaued):
    assert searching().searcher.model_copy(update={"patience": 2} | keys).has_plateaued(values) is has_plateaued


def test_the_hyperparameter_that_decides_is_named_with_as_few_samples_as_are_asked_for():
    section = {
        "optimizer": {"lr": {"type": "log", "base": 10, "minval": -5, "maxval": 0}},
        "unused": {"type": "double", "minval": 0, "maxval": 1},
        "kind": {"type": "categorical", "vals": [[1], {"a": 2}, None]},
    }
    config, leaders = searching(section), []
    for search in range(20):
        drawn = [sample_hyperparameters(config, 100 * search + number) for number in range(FEWEST_SAMPLES)]
        shares = importance(section, [(each, abs(math.log10(each["optimizer"]["lr"]) + 2)) for each in drawn])
        assert sum(shares.values()) == pytest.approx(1)
        leaders.append(next(iter(shares)))
    assert leaders.count("optimizer.lr") >= 19
