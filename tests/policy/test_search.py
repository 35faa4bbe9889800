"""What a searcher plans and decides, without running a trial."""

import dataclasses
import math
import random

import pytest

from harness.config.loading import config_from
from harness.config.problems import ConfigError
from harness.policy.search.methods import method_of
from harness.policy.search.progress import SearchProgress
from harness.records import RungEntry, State, TrialRecord
from tests.support.lab import make_config


def searching(hparams=None, **searcher):
    return config_from(make_config(hparams=hparams, searcher={"max_length": {"batches": 256}} | searcher))


@pytest.mark.parametrize(
    ("searcher", "expected"),
    [
        ({"max_trials": 32}, [(24, 8, (16, 64, 256)), (8, 8, (64, 256))]),
        ({"max_trials": 32, "mode": "aggressive"}, [(32, 16, (16, 64, 256))]),
        (
            {"max_trials": 20, "mode": "conservative", "max_concurrent_trials": 4},
            [(14, 2, (16, 64, 256)), (4, 1, (64, 256)), (2, 1, (256,))],
        ),
        ({"max_trials": 1000, "max_rungs": 2, "max_concurrent_trials": 1}, [(667, 1, (64, 256)), (333, 1, (256,))]),
        ({"max_trials": 3}, [(3, 16, (256,))]),
        (
            {"max_trials": 2, "bracket_rungs": [1, 6], "max_concurrent_trials": 0},
            [(1, 4, (1, 4, 16, 64, 256)), (1, 4, (256,))],
        ),
        (
            {"max_trials": 243, "divisor": 3, "max_rungs": 9, "mode": "aggressive", "max_length": {"epochs": 243}},
            [(243, 16, (1, 3, 9, 27, 81, 243))],
        ),
    ],
)
def test_adaptive_brackets(searcher, expected):
    brackets = method_of(searching(name="adaptive_asha", **searcher)).brackets
    assert [dataclasses.astuple(bracket) for bracket in brackets] == expected


@pytest.mark.parametrize(
    ("leaf", "points"),
    [
        ({"type": "double", "minval": 0.1, "maxval": 0.5, "count": 3}, [0.1, 0.3, 0.5]),
        ({"type": "double", "minval": 1, "maxval": 2, "count": 1}, [1.5]),
        ({"type": "log", "base": 10, "minval": -3, "maxval": -1, "count": 3}, [0.001, 0.01, 0.1]),
        ({"type": "int", "minval": 0, "maxval": 5, "count": 3}, [0, 3, 5]),
        ({"type": "int", "minval": -5, "maxval": 0, "count": 1}, [-3]),
        ({"type": "int", "minval": 1, "maxval": 3, "count": 100}, [1, 2, 3]),
    ],
)
def test_a_grid_is_the_product_of_evenly_spaced_points(leaf, points):
    section = {"a": {"b": leaf}, "c": {"type": "categorical", "vals": [[1], None]}, "d": 7}
    expected = [{"a": {"b": point}, "c": choice, "d": 7} for point in points for choice in ([1], None)]
    grid = method_of(searching(name="grid").model_copy(update={"hyperparameters": section}))
    assert [grid.hyperparameters(number, seed=0) for number in range(grid.sample_count())] == expected


@pytest.mark.parametrize(
    ("searcher", "key", "message"),
    [
        ({"name": "random"}, "searcher.max_trials", "is required"),
        ({"name": "async_halving", "max_trials": 4}, "searcher.num_rungs", "is required"),
        ({"max_trials": 4}, "searcher.max_trials", "the single searcher does not take it"),
        ({"name": "tpe", "max_trials": 20, "max_concurrent_trials": 0}, "searcher.max_concurrent_trials", "no result"),
        ({"name": "grid"}, "hyperparameters.x", "as in `count: 3`"),
        ({"time_metric": "epochs"}, "searcher.max_time", "go together"),
        ({"time_metric": "tokens", "max_time": 3}, "searcher.time_metric", "Set `min_validation_period`"),
        ({"name": "adaptive_asha", "max_trials": 4, "divisor": 1}, "searcher.divisor", "more than 1"),
    ],
)
def test_a_searchers_mistakes_name_their_key(searcher, key, message):
    with pytest.raises(ConfigError) as raised:
        searching({"x": {"type": "int", "minval": 0, "maxval": 9}}, **searcher)
    (problem,) = raised.value.problems
    assert (problem.key, message in problem.message) == (key, True)


class Simulation:
    """Feeds results to a search in any order, as the scheduler would."""

    def __init__(self, config):
        self.config, self.trials, self.entries = config, [], []

    @property
    def progress(self):
        return SearchProgress(self.config, self.trials, self.entries)

    def create(self):
        for number in self.progress.next_numbers(100):
            values = State.ACTIVE, 0, {}, None, 0, 1, None, None, None, number, False
            self.trials.append(TrialRecord(len(self.trials), 1, *values))

    def report(self, trial, result):
        if result in ("fail", "invalid"):
            changes = {"state": State.ERROR} if result == "fail" else {"state": State.COMPLETED, "is_invalid": True}
            self.trials[trial.id] = dataclasses.replace(trial, **changes)
        else:
            rung = self.progress.standing(trial)[0]
            self.entries.append(RungEntry(len(self.entries), trial.id, rung, 1, result, None))
        while decisions := self.progress.decisions():
            for entry, goes_on in decisions.items():
                self.entries[entry.id] = dataclasses.replace(entry, goes_on=goes_on)


def verdicts(results, **searcher):
    simulation = Simulation(searching(name="async_halving", num_rungs=2, divisor=2, max_trials=9, **searcher))
    simulation.create()
    for trial, result in zip(list(simulation.trials), results, strict=False):
        simulation.report(trial, result)
    return [entry.goes_on for entry in simulation.entries]


def test_the_stopping_rule_judges_once_favours_the_newcomer_and_ranks_nan_last():
    assert verdicts([5, 6, 5, None, 5.5, 5.5], stop_once=True) == [True, False, True, False, False, True]


def test_promotion_keeps_the_others_waiting():
    assert verdicts([5]) == [None]
    assert verdicts([None, 6, 5, 7]) == [None, True, True, None]


def test_a_grid_goes_on_past_points_that_fail_alike():
    simulation = Simulation(searching({"x": {"type": "int", "minval": 1, "maxval": 20, "count": 20}}, name="grid"))
    simulation.create()
    simulation.trials = [
        dataclasses.replace(t, state=State.ERROR, message="same", batches=0) for t in simulation.trials
    ]
    assert simulation.progress.left_to_create() == [4]


def test_a_failed_trial_counts_and_an_invalid_one_is_erased():
    assert (verdicts([5, "fail"]), verdicts([5, "invalid"])) == ([True], [None])


@pytest.mark.parametrize("seed", range(20))
def test_in_any_order_a_search_ends_with_its_best_trials_at_the_top(seed):
    chance = random.Random(seed)
    trials, at_once = chance.randint(1, 40), chance.randint(3, 9)
    config = searching(name="adaptive_asha", max_trials=trials, divisor=3, max_concurrent_trials=at_once)
    simulation, quality = Simulation(config), [chance.random() for _ in range(1000)]
    while simulation.create() or (ready := list(filter(simulation.progress.is_under_way, simulation.trials))):
        trial = chance.choice(ready)
        is_new = simulation.progress.standing(trial)[0] == 0
        simulation.report(trial, "invalid" if is_new and chance.random() < 0.1 else quality[trial.id])
    valid, progress = [trial for trial in simulation.trials if not trial.is_invalid], simulation.progress
    assert len(valid) == trials
    assert all(progress.held_at(trial).goes_on is False for trial in valid)
    for index, bracket in enumerate(progress.brackets):
        members = sorted((t for t in valid if t.number % len(progress.brackets) == index), key=lambda t: quality[t.id])
        assert len(members) == bracket.samples
        for rung in range(len(bracket.rungs)):
            deserving = members[: max(math.floor(len(members) / 3**rung), 1)]
            assert all(progress.standing(trial)[0] > rung for trial in deserving)


def test_preview_gives_the_plan_and_its_cost(harness):
    searcher = {"name": "adaptive_asha", "max_trials": 32, "max_length": {"epochs": 16}}
    config = harness.config(searcher=searcher)
    plan = harness.json("preview-search", config, "--epoch-length", 10)
    assert [(row["trials"], row["length"]) for row in plan["plan"]] == [(18, 1), (5, 4), (1, 16), (6, 4), (2, 16)]
    assert (plan["total"], plan["total_batches"]) == (110, 1100)
    assert "32 trials, 110 epochs.\nThat is 21% of training all in full" in harness("preview-search", config)
    assert not harness.home.exists()
