from pathlib import Path

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

LOSSES = ["nan", 5, 3, 3, "nan", 4, 6, 7]
EVERY_BATCH = {"min_validation_period": {"batches": 1}, "hparams": {"losses": LOSSES}, "batches": 8}


def kept(result):
    listed = [checkpoint for checkpoint in result.checkpoints if checkpoint["state"] == "COMPLETED"]
    folder = Path(result.checkpoints[0]["path"]).parent
    assert {entry.name for entry in folder.iterdir()} == {checkpoint["uuid"] for checkpoint in listed}
    return [checkpoint["batches"] for checkpoint in listed]


@pytest.mark.parametrize(
    ("policy", "smaller_is_better", "saved"),
    [
        ("all", True, [1, 2, 3, 4, 5, 6, 7, 8]),
        ("best", True, [2, 3, 8]),
        ("best", False, [2, 7, 8]),
        ("none", True, [8]),
    ],
)
def test_checkpoint_policy(lab, policy, smaller_is_better, saved):
    keys = {"checkpoint_policy": policy, "searcher": {"smaller_is_better": smaller_is_better}}
    assert lab.run("contract:OneWeight", **keys, **EVERY_BATCH).saved_at() == saved


@pytest.mark.parametrize(
    ("storage", "expected"),
    [
        ({}, [3, 8]),
        ({"save_trial_best": 3, "save_trial_latest": 2}, [3, 4, 6, 7, 8]),
        ({"save_trial_best": 7, "save_trial_latest": 0}, [1, 2, 3, 4, 6, 7, 8]),
        ({"save_trial_best": 0, "save_trial_latest": 0, "save_experiment_best": 1}, [3]),
        ({"save_trial_best": 0, "save_trial_latest": 0}, []),
    ],
)
def test_nan_ranks_last_and_the_earlier_wins_a_tie(lab, storage, expected):
    assert (
        kept(lab.run("contract:OneWeight", checkpoint_policy="all", checkpoint_storage=storage, **EVERY_BATCH))
        == expected
    )


def test_a_best_checkpoint_from_the_old_end_survives_continue(lab):
    first = lab.run("contract:OneWeight", 3, {"losses": [9, 4, 3, 9, 9, 9]}, min_validation_period={"batches": 2})
    longer = lab.resume(first, "searcher.max_length.batches=6")
    assert (kept(longer), longer.trial["best_validation"]["value"]) == ([3, 6], 3)


def test_an_unfinished_trial_is_trimmed_but_keeps_a_fallback(lab):
    keys = {"checkpoint_storage": {"save_trial_latest": 0}, "min_checkpoint_period": {"batches": 1}}
    assert kept(lab.run(data={"raise_at": 9}, expect="ERROR", **keys)) == [7, 8]


def test_tensorboard_shows_one_unbroken_curve(lab):
    keys = {"scheduling_unit": 1, "min_checkpoint_period": {"batches": 5}, "max_restarts": 1}
    # Event files are ordered by the second in which they began.
    result = lab.run(data={"kill_at": [9], "sleep": 0.15}, **keys)
    events = EventAccumulator(result.trial["tensorboard"]).Reload()
    points = [(event.step, event.tensor_proto.float_val[0]) for event in events.Tensors("training/loss")]
    assert points == result.history()
    assert [event.step for event in events.Tensors("validation/loss")] == [12]
