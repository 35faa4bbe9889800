"""Configs that are valid, or nearly, and not what their writers meant."""

import json

import numpy as np
import pytest

from harness.config.loading import config_from, load_config, override_config
from harness.config.problems import ConfigError
from harness.errors import InputError
from harness.service import control
from tests.support.lab import make_config


def ranked_by(metric, **more):
    return config_from(make_config(searcher={"metric": metric, **more}))


def said(tmp_path, *overrides, **keys):
    (path := tmp_path / "const.yaml").write_text(json.dumps(make_config(**keys)))
    load_config(path, overrides, (notes := []).append)
    return notes


@pytest.mark.parametrize(
    "metric", ["acc", "val_acc", "eval/F1_macro", "top1_accuracy", "acc@5", "acc/val", "rougeL", "terrain_iou"]
)
def test_a_score_is_ranked_from_its_largest_value_unless_the_config_says(metric):
    assert not ranked_by(metric).searcher.smaller_is_better
    assert ranked_by(metric, smaller_is_better=True).searcher.smaller_is_better


@pytest.mark.parametrize(
    "metric", ["loss", "acc_loss", "neg_accuracy", "val/1-acc", "time_to_acc", "err2", "accel", "reward_mse", "layer2"]
)
def test_any_other_metric_is_ranked_from_its_smallest(metric):
    assert ranked_by(metric).searcher.smaller_is_better


def test_a_stored_direction_follows_another_metric_whose_name_tells_one():
    def after(config, *overrides):
        return override_config(config, overrides).searcher.smaller_is_better

    assert not after(ranked_by("loss"), "searcher.metric=accuracy")
    assert not after(ranked_by("accuracy"), "searcher.metric=hits")
    assert after(ranked_by("accuracy"), "searcher.metric=val_loss")
    assert after(ranked_by("loss"), "searcher.metric=acc", "searcher.smaller_is_better=true")
    assert after(ranked_by("accuracy", smaller_is_better=True), "max_restarts=1")


def test_the_chosen_direction_and_a_range_without_a_type_are_told(tmp_path):
    hparams = {"net": {"lr": {"minval": 0.1, "maxval": 1}}, "width": {"vals": [1, 2]}, "mlp": {"depth": 2}}
    assert said(tmp_path, hparams=hparams, searcher={"metric": "acc"}) == [
        "A larger acc is taken to be better. searcher.smaller_is_better decides that.",
        "hyperparameters.net.lr has no `type`, so it is a constant mapping. To search it, add one: int, double or log.",
        "hyperparameters.width has no `type`, so it is a constant mapping. To search it, add one: categorical.",
    ]


def test_a_log_range_of_values_is_told_its_exponents(tmp_path):
    def notes(minval, maxval):
        return said(tmp_path, hparams={"lr": {"type": "log", "base": 10, "minval": minval, "maxval": maxval}})

    assert notes(-4, -1) == notes(0, 1) == notes(0.5, 1) == []
    assert notes(1e-4, 0.1) == [
        "hyperparameters.lr goes from 1 to 1.259, since the bounds are exponents. "
        "For 0.0001 to 0.1, write minval: -4, maxval: -1."
    ]


def test_numpys_numbers_are_plain_and_another_object_is_named():
    assert config_from(make_config(hparams={"n": np.int64(3), "xs": np.ones(1)})).hyperparameters["xs"] == [1.0]
    with pytest.raises(InputError, match="an object of the class range"):
        config_from(make_config(hparams={"n": range(3)}))


def test_an_override_that_adds_a_hyperparameter_is_told(tmp_path, lab):
    hparams = {"model": {"width": 1}}
    assert said(tmp_path, "hyperparameters.model.width={type: const, val: 2}", hparams=hparams) == []
    (note,) = said(tmp_path, "hyperparameters.model.widht=2", hparams=hparams)
    assert note.endswith("Did you mean hyperparameters.model.width?")
    control.pause(lab.store, experiment_id := lab.submit(hparams=hparams))
    lab.finish(experiment_id, expect="PAUSED")
    assert control.continue_(lab.store, experiment_id, ["hyperparameters.model.widht=2"]) == [note]


@pytest.mark.parametrize(
    ("override", "fix"),
    [
        ("searcher.max_length={epochs:10}", "`epochs:` needs a space after its colon."),
        ("rate=0.1", "Did you mean `hyperparameters.rate`?"),
    ],
)
def test_a_typo_is_told_its_own_fix(tmp_path, override, fix):
    with pytest.raises(ConfigError) as caught:
        said(tmp_path, override, hparams={"rate": 1})
    assert [problem.message.endswith(fix) for problem in caught.value.problems] == [True]
