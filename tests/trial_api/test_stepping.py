import pytest

ONE_WEIGHT = "contract:OneWeight"


def moves(result):
    """After how many batches the scheduler moved, once for each step that it took."""
    steps = result.journal("steps")
    return [batches for batches in range(1, len(steps)) for _ in range(steps[batches] - steps[batches - 1])]


@pytest.mark.parametrize(
    ("mode", "frequency", "aggregation", "expected"),
    [
        ("STEP_EVERY_EPOCH", 1, 1, [10, 20, 30]),
        ("STEP_EVERY_EPOCH", 1, 4, [8, 20, 28]),
        ("STEP_EVERY_EPOCH", 2, 1, [20]),
        ("STEP_EVERY_BATCH", 10, 1, [10, 20, 30]),
        ("STEP_EVERY_BATCH", 5, 12, [12, 12, 24, 24]),
        ("STEP_EVERY_OPTIMIZER_STEP", 1, 8, [8, 16, 24]),
        ("STEP_EVERY_OPTIMIZER_STEP", 2, 6, [12, 24]),
        ("MANUAL_STEP", 1, 1, []),
    ],
)
def test_when_schedulers_step(lab, mode, frequency, aggregation, expected):
    hparams = {"mode": mode, "frequency": frequency}
    assert moves(lab.run(ONE_WEIGHT, 31, hparams, optimizations={"aggregation_frequency": aggregation})) == expected


@pytest.mark.parametrize(
    ("optimizations", "clip", "weights"),
    [
        ({}, None, [-1, -3, -6, -10]),
        ({"aggregation_frequency": 2}, None, [0, -1.5, -1.5, -5]),
        ({"aggregation_frequency": 2, "average_aggregated_gradients": False}, None, [0, -3, -3, -10]),
        ({"aggregation_frequency": 2}, 2, [0, -1.5, -1.5, -3.5]),
    ],
)
def test_gradients_are_averaged_then_clipped(lab, optimizations, clip, weights):
    assert lab.run(ONE_WEIGHT, 4, {"clip": clip}, optimizations=optimizations).journal("weight") == weights


def test_positions_in_the_epoch(lab):
    positions = lab.run(ONE_WEIGHT, 4, {"records": 3}).journal("position")
    assert positions == [[0, True, False], [0, False, False], [0, False, True], [1, True, False]]


@pytest.mark.parametrize(("length", "batches"), [({"epochs": 2}, 20), ({"records": 14}, 3), ({"records": 1}, 1)])
def test_units_of_length(lab, length, batches):
    assert lab.run(ONE_WEIGHT, searcher={"max_length": length}).trial["batches"] == batches


@pytest.mark.oldest_torch
def test_metrics_are_reduced(lab):
    metrics = lab.run(ONE_WEIGHT, 12).trial["metrics"]
    assert metrics["training"][0]["metrics"] == {
        "loss": 1.5,
        "odd": 2,
        "text": None,
        "array": 1.5,
        "batches": 4,
        "epochs": 0,
    }
    # The records are 0 to 6, in batches of three, three and one.
    expected = {"loss": 3, "sum": 21, "max": 6, "min": 0, "batches": 12, "epochs": 1}
    assert metrics["validation"] == [{"batches": 12, "metrics": expected}]


def test_evaluate_full_dataset(lab):
    (report,) = lab.run("contract:FullDataset").trial["metrics"]["validation"]
    assert report["metrics"] == {"loss": 7, "by_class": [1, 2], "batches": 12, "epochs": 2}


def test_a_trial_that_asks_to_stop_ends_at_its_next_report_and_can_be_continued(lab):
    stopped = lab.run(ONE_WEIGHT, 20, {"stop_at": 6}, {})
    assert (stopped.saved_at(), stopped.history(group="validation")) == ([8], [])
    assert lab.resume(stopped, "searcher.max_length.batches=21").trial["batches"] == 21


def test_invalid_hyperparameters_end_the_trial_without_a_restart(lab):
    in_init = lab.run("contract:Misbehaving", hparams={"mistake": "invalid"}, max_restarts=3)
    assert (in_init.trial["attempts"], in_init.trial["message"], in_init.saved_at()) == (1, "too wide", [])
    in_training = lab.run(ONE_WEIGHT, hparams={"invalid_at": 6}, max_restarts=3)
    assert (in_training.trial["attempts"], in_training.saved_at()) == (1, [5])
    assert "Traceback" not in in_init.log + in_training.log


@pytest.mark.oldest_torch
def test_what_the_context_tells(lab):
    result = lab.run(
        "contract:Curious", data={"folder": "x"}, environment={"environment_variables": ["OMP_NUM_THREADS=2"]}
    )
    assert result.journal("ids") == [[1, 1, result.trial["seed"]]]
    (config,) = result.journal("config")
    assert config["hyperparameters"] == {"global_batch_size": {"type": "const", "val": 4}}
    assert (config["data"], config["searcher"]["max_length"]) == ({"folder": "x"}, {"batches": 12})
    assert (result.journal("sizes"), result.journal("ranks")) == ([[4, 4]], [[0, 1, ["x"]]])
    assert result.journal("threads") == [2]
    assert len(list(lab.store.home.tensorboard(1, 1).glob("*.pt.trace.json"))) == 1
