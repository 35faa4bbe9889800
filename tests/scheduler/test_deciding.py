"""Repeats, plateaus and enlarged searches, with real trials."""

import statistics

import pytest

from harness.errors import InputError
from harness.service import control
from harness.service.queries import checkpoints, experiments
from harness.service.queries.outcome import shortfall_of
from tests.scheduler.test_searches import SCORED, UNIT, halving, lengths, xs
from tests.support.scripts import ends_of

LUCKY = """
from searched import Scored

class Trial(Scored):
    def evaluate_batch(self, batch):
        return {"score": self.x + {1: 9, 2: -3}.get(self.id, 0)}
"""
PATIENT = {"searcher": {"patience": 2}, "min_validation_period": {"batches": 2}}
REPORTS = """
import harness

for loss in [3, 2, 2, 5, 1]:
    harness.report(loss=loss)
"""
ON_THE_CORE_API = """
import determined

with determined.core.init() as core:
    for step, loss in enumerate([3, 2, 2, 5, 1], start=1):
        core.train.report_validation_metrics(step, {"loss": loss})
        if core.preempt.should_preempt():
            break
"""
slow = pytest.mark.slow


def test_the_best_mean_wins_over_the_luckiest_seed(lab):
    lab.write("lucky.py", LUCKY)
    keys = {"searcher": {"name": "grid", "metric": "score", "repeats": 2}}
    keys["checkpoint_storage"] = {"save_trial_best": 0, "save_trial_latest": 0, "save_experiment_best": 1}
    results = lab.search("lucky:Trial", 1, hparams={"x": {"type": "categorical", "vals": [1, 2]}}, **keys)
    assert (xs(results), len({each.trial["seed"] for each in results})) == ([1, 1, 2, 2], 4)
    details = experiments.report(lab.store, 1)
    assert details["samples"] == [
        {"trial_ids": [3, 4], "results": 2, "mean": 2, "std": 0},
        {"trial_ids": [2, 1], "results": 2, "mean": 4, "std": statistics.stdev([10, -2])},
    ]
    assert (details["ranking"][0], checkpoints.best(lab.store, 1, 1)[0]["trial_id"]) == (3, 3)
    assert details["importance"]["unknown_because"] == "It takes two or more hyperparameters that vary."


def test_halving_on_one_slot_promotes_all_of_a_samples_repeats(lab):
    keys = halving(max_trials=2, num_rungs=2, repeats=2) | {"resources": {"max_slots": 1}}
    assert lengths(lab.search(SCORED, 4, hparams=UNIT, **keys)) == [4, 4, 2, 2]


def test_a_script_is_given_its_seed_and_one_that_ignores_it_is_found_out(lab):
    lab.write("seeded.py", "import sys, harness\nharness.report(loss=int(sys.argv[1]))")
    keys = {"searcher": {"repeats": 2, "max_length": None}}
    results = lab.search("python seeded.py {{seed}}", **keys)
    assert [each.trial["best_validation"]["value"] for each in results] == [each.trial["seed"] for each in results]
    assert shortfall_of(lab.store, results[0].id) is None
    assert "--seed {{seed}}" in shortfall_of(lab.store, lab.run("python seeded.py 0", **keys).id)


def test_a_finished_halving_search_takes_more_trials_and_judges_the_old_ones_again(lab):
    keys = halving(max_trials=2, num_rungs=2) | {
        "reproducibility": {"experiment_seed": 1}
    }  # The first two are the best.
    first = lab.search(SCORED, 4, hparams=UNIT, **keys)
    assert lengths(first) == [4, 2]
    with pytest.raises(InputError, match=r"has completed\. Raise searcher\.max_trials\."):
        control.continue_(lab.store, 1, [])
    lab.resume(first[0], "searcher.max_trials=4")
    results = lab.results(1)
    assert sorted(xs(results))[:2] == sorted(xs(first))
    assert lengths(results) == [4, 4, 2, 2]


def test_a_trial_stops_on_a_plateau_wherever_it_is_interrupted_and_goes_on_with_more_patience(lab):
    data = {"scores": [3, 2, 2, 5, 1, 1]}
    straight, _ = lab.check_exact("branching:Scripted", data=data, pause_at=[5, 7], **PATIENT)
    assert (straight.trial["batches"], straight.trial["plateaued"], straight.saved_at("end")) == (8, True, [8])
    with pytest.raises(InputError, match="would stop at once, since loss has not improved in 2 validations"):
        control.continue_(lab.store, straight.id, ["searcher.max_length.batches=14"])
    longer = lab.resume(straight, "searcher.patience=3")
    assert (longer.trial["batches"], longer.trial["plateaued"]) == (12, False)


def test_a_patience_that_is_added_later_counts_against_the_best_so_far(lab):
    first = lab.run("branching:Scripted", 2, data={"scores": [1, 4, 3, 2, 2, 2]}, min_validation_period={"batches": 2})
    longer = lab.resume(first, "searcher.max_length.batches=12", "searcher.patience=2")
    assert (longer.trial["batches"], longer.trial["plateaued"]) == (6, True)


@pytest.mark.parametrize("source", [REPORTS, ON_THE_CORE_API], ids=["report", "core"])
def test_a_script_that_only_reports_stops_on_a_plateau(lab, source):
    lab.write("reports.py", source)
    result = lab.run("python reports.py", searcher={"patience": 2, "max_length": None})
    assert (len(result.history(group="validation")), result.trial["attempts"], result.trial["plateaued"]) == (
        4,
        1,
        True,
    )


@pytest.mark.parametrize(
    ("script", "metric"),
    [
        ("script_transformers", "eval_loss"),
        pytest.param("script_lightning", "eval_loss", marks=slow),
        pytest.param("script_loop", "loss", marks=slow),
    ],
)
def test_an_attached_script_ends_its_training_on_a_plateau_and_its_repeats_differ(lab, scripts, script, metric):
    searcher = {"patience": 1, "min_delta": 1e9, "repeats": 2}
    results = lab.search(**scripts.keys(script, metric=metric, searcher=searcher, pauses=[4]))
    for result in results:
        assert [batches for batches, _ in result.history(metric, "validation")][1:] == [result.trial["batches"]]
        assert result.trial["exact"]
    assert len({end["weights"] for result in results for end in ends_of(result)}) == 2
