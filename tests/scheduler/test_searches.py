import pytest

from harness import HarnessError
from harness.service import control
from harness.service.queries import experiments
from tests.support.lab import warm_start
from tests.support.layouts import on

SCORED = "searched:Scored"
UNIT = {"x": {"type": "double", "minval": 0, "maxval": 1}}


def choices(*values):
    return {"x": {"type": "categorical", "vals": list(values)}}


def searcher(name, **keys):
    return {"searcher": {"name": name, "metric": "score", **keys}}


def halving(**keys):
    return searcher("async_halving", **{"num_rungs": 3, "divisor": 2, "max_trials": 4} | keys)


def xs(results):
    return [result.trial["hyperparameters"]["x"] for result in results]


def lengths(results):
    """From the best sample to the worst."""
    return [result.trial["batches"] for result in sorted(results, key=lambda r: r.trial["hyperparameters"]["x"])]


def test_a_promoted_trial_has_paused_and_has_the_bits_of_one_that_never_waited(lab):
    keys = {"optimizations": {"aggregation_frequency": 2}, "resources": {"max_slots": 1}}  # rung 3 is in mid-step
    keys["reproducibility"] = {"experiment_seed": 8}  # the first sample is the best, and has to wait for a second
    results = lab.search(SCORED, hparams=UNIT, **halving(), **keys)
    straight = lab.search(SCORED, hparams=UNIT, **searcher("random", max_trials=4), **keys)
    assert xs(results) == xs(straight)
    assert (lengths(results)[0], lengths(results)[-1]) == (12, 3)
    assert {(result.trial["state"], result.trial["restarts"]) for result in results} == {("COMPLETED", 0)}
    finished = [(ours, theirs) for ours, theirs in zip(results, straight, strict=True) if ours.trial["batches"] == 12]
    assert any(ours.trial["attempts"] > 1 for ours, _ in finished)
    for ours, theirs in finished:
        assert ours.learned() == theirs.learned()
        assert [batches for batches, _ in ours.history("score", "validation")] == [3, 6, 12]
    assert all(result.trial["latest_checkpoint"]["batches"] == result.trial["batches"] for result in results)


@pytest.mark.parametrize(
    ("time", "period", "ends"),
    [
        ({"time_metric": "batches", "max_time": 12, "max_length": None}, 4, {4, 8, 12}),
        pytest.param(
            {"time_metric": "epochs", "max_time": 4, "max_length": None}, 0, {5, 10, 20}, marks=pytest.mark.slow
        ),
        ({"time_metric": "tokens", "max_time": 80, "max_length": {"batches": 100}}, 5, {5, 10}),
    ],
)
def test_with_a_time_metric_trials_are_stopped_and_never_wait(lab, time, period, ends):
    keys = {"min_validation_period": {"batches": period}, "resources": {"max_slots": 1}}
    results = lab.search(SCORED, hparams=UNIT, **halving(**time), **keys)
    assert results[0].trial["batches"] == lengths(results)[0] == max(ends)
    assert min(ends) in lengths(results)
    assert set(lengths(results)) <= ends
    assert {(result.trial["state"], result.trial["attempts"]) for result in results} == {("COMPLETED", 1)}


@pytest.mark.slow
def test_trials_on_two_ranks_that_crash_are_judged_once(lab):
    keys = on(2, hparams=UNIT) | {"data": {"kill_once_at": 5}, "max_restarts": 1}
    results = lab.search(SCORED, **halving(), **keys)
    assert lengths(results)[0] == 12
    assert len(lab.store.rung_entries(1)) == sum([3, 6, 12].index(length) + 1 for length in lengths(results))


def test_a_grid_ranks_nan_and_failures_last_and_keeps_the_experiments_best(lab):
    storage = {"save_trial_latest": 0, "save_trial_best": 0, "save_experiment_best": 2}
    grid = choices("nan", 3, "fail", 1, "invalid", 2)
    results = lab.search(SCORED, 2, grid, checkpoint_storage=storage, **searcher("grid"))
    assert [result.trial["state"] for result in results].count("ERROR") == 1
    assert experiments.describe(lab.store, 1, False)["ranking"] == [4, 6, 2, 1, 3, 5]
    assert [bool(result.trial["latest_checkpoint"]) for result in results] == [False, False, False, True, False, True]
    assert len(list(lab.store.home.experiment(1).glob("trial-*/checkpoints/*"))) == 2


def test_an_invalid_sample_is_replaced_and_a_search_is_continued(lab):
    results = lab.search(SCORED, 1, UNIT, {"invalid_above": 0.5}, **searcher("random", max_trials=3))
    assert (sum(x <= 0.5 for x in xs(results)), len(results) > 3) == (3, True)
    with pytest.raises(HarnessError, match="Every trial of experiment 1 has completed"):
        control.continue_(lab.store, 1, [])
    with pytest.raises(HarnessError, match="hyperparameters cannot change"):
        control.continue_(lab.store, 1, ["hyperparameters.x.maxval=2"])
    lab.resume(results[0], "searcher.max_trials=4", "searcher.max_length.batches=2")
    assert [r.trial["batches"] for r in lab.results(1) if r.trial["hyperparameters"]["x"] <= 0.5] == [2] * 4


def test_a_search_whose_first_trials_fail_alike_gives_up(lab):
    keys = searcher("random", max_trials=500, max_concurrent_trials=1)
    assert len(lab.search(SCORED, hparams={"x": "fail"}, expect="ERROR", **keys)) == 3


@pytest.mark.parametrize("limit", [{"resources": {"max_slots": 2}}, searcher("grid", max_concurrent_trials=2)])
def test_no_more_trials_run_at_once_than_allowed(lab, limit):
    lab.submit(SCORED, 4, choices(1, 2, 3, 4), {"sleep": 0.05}, **searcher("grid") | limit)
    counts = set()
    lab.until(lambda: counts.add(len(lab.store.running_attempts())) or not lab.store.has_work())
    assert (max(counts), len(lab.results(1))) == (2, 4)


def test_every_trial_of_a_search_gets_its_warm_start_which_retention_spares(lab):
    source = lab.run(SCORED, 2)
    keys = searcher("random", max_trials=2)
    results = lab.search(SCORED, 1, start=warm_start(source.final), **keys)
    assert all("a warm start" in result.log for result in results)
    lab.resume(source, "searcher.max_length.batches=4", "checkpoint_storage.save_trial_best=0")
    assert source.final.exists()


@pytest.mark.slow
def test_tpe_closes_in_and_repeats_on_any_number_of_slots(lab):
    inner = {
        "kind": {"type": "categorical", "vals": [[1], [2], None]},
        "lr": {"type": "log", "base": 10, "minval": -4, "maxval": -1},
        "depth": {"type": "int", "minval": 1, "maxval": 4},
    }
    keys = searcher("tpe", max_trials=30, max_concurrent_trials=2)
    first = lab.search("searched:Bowl", 1, UNIT | {"inner": inner}, **keys)
    scores = [result.trial["best_validation"]["value"] for result in first]
    assert sum(scores[20:]) < sum(scores[:10]) / 2
    keys["searcher"]["max_trials"] = 14
    again = lab.search("searched:Bowl", 1, UNIT | {"inner": inner}, resources={"max_slots": 1}, **keys)
    assert [result.trial["hyperparameters"] for result in again] == [r.trial["hyperparameters"] for r in first[:14]]
