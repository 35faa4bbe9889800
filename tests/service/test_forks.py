import json
import os
import time

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness.errors import InputError
from harness.records import ALL
from harness.service import control, deleting
from harness.service.forking.create import fork
from harness.service.forking.plan import plan_fork
from harness.service.queries import experiments
from harness.service.queries.charts import markers
from harness.service.queries.logs.reader import LogReader
from harness.service.recovery.rebuild import rebuild
from harness.service.replay import plan, rerun
from harness.service.submit.new_version import NewCode
from harness.store.store import Store
from tests.support.lab import Result, warm_start
from tests.support.layouts import on
from tests.support.scripts import ends_of

TUNABLE = "branching:Tunable"
KEYS = {
    "min_validation_period": {"batches": 4},
    "min_checkpoint_period": {"batches": 4},
    "checkpoint_storage": {"save_trial_latest": 9},
    "optimizations": {"aggregation_frequency": 2},
}
SWEEP = "searcher.name=grid", "hyperparameters.lr={type: categorical, vals: [0.01, 0.1, 0.0]}"
slow = pytest.mark.slow


def forked(lab, parent, at_batch, *overrides, **options):
    return lab.finish(fork(lab.store, parent.trial["id"], at_batch, overrides)["experiment_id"], **options)


def assert_same_end(one, other):
    assert one.learned() == other.learned()
    assert json.dumps(one.trial["metrics"]) == json.dumps(other.trial["metrics"])
    assert one.trial["exact"], one.log


def batches_of_each_attempt(lab, result):
    return [attempt.usage.batches for attempt in lab.store.attempts(result.trial["id"])]


def test_with_no_change_it_ends_on_its_parents_bits_from_any_batch_and_outlives_its_parent(lab):
    parent = lab.run(TUNABLE, **KEYS)
    learned, wanted = parent.learned(), {0: [12], 3: [3, 9], 4: [8], 7: [3, 5], 12: [0]}
    created = {batch: fork(lab.store, 1, batch)["experiment_id"] for batch in wanted}
    deleting.delete_experiment(lab.store, parent.id)
    for batch, experiment_id in created.items():
        child = lab.finish(experiment_id)
        assert (child.learned(), child.trial["metrics"], child.trial["exact"]) == (
            learned,
            parent.trial["metrics"],
            True,
        )
        assert batches_of_each_attempt(lab, child) == wanted[batch]
        assert "pause" not in [each["kind"] for each in markers.markers(lab.store, child.trial["id"], ALL)["items"]]
        assert child.trial["source"] | {"checkpoint": 0} == {
            "kind": "fork",
            "trial_id": 1,
            "at_batch": batch,
            "checkpoint": 0,
        }
    curves = EventAccumulator(Result(lab, created[7]).trial["tensorboard"]).Reload()
    assert [point.step for point in curves.Scalars("training/loss")] == [4, 8, 12]


def test_a_cool_down_replays_under_the_old_settings_and_then_takes_the_new(lab):
    parent = lab.run(TUNABLE, hparams={"cool_from": 2}, data={"writes_at": 2}, **KEYS)
    child = forked(lab, parent, 6, "hyperparameters.lr=0.1", "searcher.max_length.batches=10")
    rates = child.journal("lr")[-6:]
    assert rates[:2] == parent.journal("lr")[4:6]
    assert rates[2:] == pytest.approx([0.1 * left / 8 for left in (4, 4, 2, 2)])
    assert child.history()[0] == parent.history()[0]
    assert [batches for batches, _ in child.history()] == [4, 6, 8, 10]
    assert child.trial["best_validation"]["batches"] > 6
    assert (child.working_folder / "vocabulary").read_text() == "kept"
    assert_same_end(forked(lab, child, 7), child)
    with pytest.raises(InputError, match=r"has trained from 4 to 10\. Give one from 4 to 10, or fork trial 1\."):
        fork(lab.store, child.trial["id"], 3)


def test_a_sweep_replays_its_trunk_once_and_ranks_by_what_came_after(lab):
    parent = lab.run(TUNABLE, **KEYS)
    results = lab.results(forked(lab, parent, 6, *SWEEP).id)
    assert [batches_of_each_attempt(lab, each) for each in results] == [[2, 6], [6], [6]]
    assert results[0].learned() == parent.learned()
    assert len({json.dumps(each.learned()) for each in results}) == 3
    assert {each.history()[0] for each in results} == {parent.history()[0]}
    assert all(each.trial["best_validation"]["batches"] > 6 for each in results)
    assert_same_end(forked(lab, results[1], 5), results[1])
    replayed = plan.plan_replay(lab.store, results[2].trial["id"], 7, False, None)
    assert not rerun.replay(lab.store, replayed, False, rerun.Output(print, print)).differences

    before = experiments.describe(lab.store, results[0].id, with_metrics=True)
    lab.store.close()
    for file in lab.store.home.root.glob("harness.db*"):
        file.unlink()
    lab.store = Store(lab.store.home)
    rebuild(lab.store)
    after = experiments.describe(lab.store, results[0].id, with_metrics=True)
    keys = "metrics", "hyperparameters", "seed", "source", "parent_id", "best_validation", "usage", "state"
    assert [[t[key] for key in keys] for t in after["trials"]] == [[t[key] for key in keys] for t in before["trials"]]


def test_the_trunk_follows_each_change_of_config_and_code_and_survives_a_kill(lab):
    keys = {"checkpoint_policy": "none", "checkpoint_storage": {"save_trial_best": 0}, "max_restarts": 1}
    first = lab.run(TUNABLE, 4, data={"kill_at": [6]}, **keys)
    (lab.code / "branching.py").write_text((lab.code / "branching.py").read_text().replace("else 1)", "else 3)"))
    control.continue_(
        lab.store, first.id, ["searcher.max_length.batches=12", "hyperparameters.lr=0.03"], code=NewCode(lab.code)
    )
    parent = lab.finish(first.id)
    created = fork(lab.store, 1, 2)
    assert (created["at_batch"], created["replays_from"]) == (4, 0)
    assert "got its present settings at batch 4" in created["notes"][0]
    assert_same_end(lab.finish(created["experiment_id"]), parent)
    child = forked(lab, parent, 9)
    assert_same_end(child, parent)
    assert [each["code_version"] for each in child.trial["attempt_history"]] == [1, 2, 2, 2]


def test_a_fork_of_a_searchs_trial_keeps_its_sample_and_the_validations_at_its_rungs(lab):
    searcher = {"name": "async_halving", "max_trials": 2, "num_rungs": 2, "divisor": 2}
    results = lab.search(
        TUNABLE, hparams={"lr": {"type": "log", "base": 10, "minval": -3, "maxval": -1}}, searcher=searcher
    )
    winner = max(results, key=lambda each: each.trial["batches"])
    assert_same_end(forked(lab, winner, 3), winner)


def test_a_fork_from_a_warm_start_keeps_that_checkpoint_in_its_own_storage(lab):
    source = lab.run(TUNABLE, 2)
    parent = lab.run(
        TUNABLE,
        4,
        start=warm_start(source.final),
        checkpoint_storage={"type": "shared_fs", "host_path": str(lab.folder / "disk")},
    )
    learned, created = parent.learned(), fork(lab.store, parent.trial["id"], 1)["experiment_id"]
    for each in (parent, source):
        deleting.delete_experiment(lab.store, each.id)
    assert lab.finish(created).learned() == learned
    deleting.delete_experiment(lab.store, created)
    assert list((lab.folder / "disk").iterdir()) == []


def test_a_replay_that_departs_from_the_parent_is_not_called_exact(lab):
    (scale := lab.folder / "scale").write_text("1")
    parent = lab.run(TUNABLE, data={"scale_in": str(scale)})
    scale.write_text("2")
    children = lab.results(forked(lab, parent, 6, *SWEEP).id)
    cause = "its replay of trial 1 reported other metrics at batch 4"
    assert [(each.trial["exact"], each.trial["nondeterminism"]) for each in children] == [(False, cause)] * 3


def test_the_parents_secrets_stay_hidden_in_the_log_of_its_replay(lab):
    lab.write("telling.py", "import os\nfrom branching import Tunable\nprint('told', os.environ.get('API_TOKEN'))")
    lab.run("telling:Tunable", environment={"environment_variables": ["API_TOKEN=a1b2c3d4e5f6"]})
    child = lab.finish(fork(lab.store, 1, 6, ["environment.environment_variables=[]"])["experiment_id"])
    told = [line.text for line in LogReader(lab.store, child.id).new_lines() if "told" in line.text]
    assert [text.split()[-1] for text in told] == ["********", "None"]


def test_it_names_a_new_key_and_the_files_that_it_lacks_and_has_no_result_until_it_has_its_own(lab):
    parent = lab.run(TUNABLE, hparams={"lr": 0.01}, data={"writes_at": 10}, **KEYS)
    os.utime(parent.working_folder / "vocabulary", (time.time() + 60,) * 2)
    created = fork(lab.store, 1, 4, ["hyperparameters.lrr=1", "data.raise_at=5", "max_restarts=0"])
    assert "Did you mean hyperparameters.lr?" in created["notes"][0]
    assert created["notes"][-1].endswith("wrote after that batch: journal.jsonl, vocabulary.")
    assert lab.finish(created["experiment_id"], expect="ERROR").trial["best_validation"] is None


def test_any_change_that_may_affect_the_training_applies_from_the_batch_that_was_asked_for(lab):
    lab.resume(lab.run(TUNABLE, 4), "searcher.max_length.batches=8", "hyperparameters.lr=0.03")
    changes = {"name=other": 4, "resources.priority=1": 4, "runtime.precision=bf16": 2, "scheduling_unit=3": 2}
    assert {each: plan_fork(lab.store, 1, 2, [each]).fork.at_batch for each in changes} == changes


def test_what_cannot_be_forked_is_refused_and_creates_nothing(lab):
    lab.run(TUNABLE)
    refusals = {
        (13,): "has trained from 0 to 12",
        (8, "searcher.max_length.batches=4"): r"For 4 more, give --config searcher\.max_length\.batches=12",
        (12, "hyperparameters.lr=1"): "its changes would train nothing",
        (8, "searcher.repeats=3"): "goes on with its parent's seed",
        (8, "reproducibility.experiment_seed=3"): "goes on with its parent's seed",
        (8, "resources.slots_per_trial=2"): "fork at a batch that it has saved: 12",
    }
    for (batch, *overrides), said in refusals.items():
        with pytest.raises(InputError, match=said):
            fork(lab.store, 1, batch, overrides)
    assert [each.name for each in lab.store.home.experiments.iterdir()] == ["1"]


@slow
def test_it_replays_on_several_ranks(lab):
    parent = lab.run(TUNABLE, 6, **on(2, "fsdp"))
    assert_same_end(forked(lab, parent, 3), parent)


@pytest.mark.parametrize(
    ("script", "variant", "metric"),
    [
        ("script_transformers", "lora", "eval_loss"),
        pytest.param("script_transformers", "saves", "eval_loss", marks=slow),
        pytest.param("script_lightning", "plain", "eval_loss", marks=slow),
        pytest.param("script_loop", "plain", "loss", marks=slow),
    ],
)
def test_a_script_is_forked_and_does_what_follows_its_training_once(lab, scripts, script, variant, metric):
    parent = scripts.run(
        script, variant, metric=metric, checkpoint_policy="all", checkpoint_storage={"save_trial_latest": 9}
    )
    child = forked(lab, parent, 7)
    assert json.dumps(child.trial["metrics"]) == json.dumps(parent.trial["metrics"])
    assert ends_of(child)[-1]["weights"] == ends_of(parent)[0]["weights"]
    assert (child.trial["exact"], child.trial["attempts"]) == (True, 1 if variant == "saves" else 2)
