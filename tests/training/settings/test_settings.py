"""A changed hyperparameter takes effect, and an unchanged trial stays exact."""

import json
import shutil

import pytest
import torch

from harness.checkpoint.format.manifest import seal
from harness.checkpoint.restore.opening import open_checkpoint
from harness.training.settings.records import Change, changes, inferred_record, merged, plain
from tests.support.foreign_samples import sample
from tests.support.lab import resume_from, warm_start

TUNED = "settings:Tuned"
LONGER = "searcher.max_length.batches=8"
SCHEDULES = ["step", "milestones", "cosine", "lambda", "one_cycle", "sequential", "homemade", "in_a_callback"]


def without_its_record(checkpoint):
    """Make it as release 0.1.0 saved it."""
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    del manifest["state"]["settings"], manifest["checksum"]
    (checkpoint / "manifest.json").write_bytes(seal(manifest))


@pytest.mark.oldest_torch
@pytest.mark.parametrize("schedule", [None, *SCHEDULES, "plateau", "by_hand"])
def test_a_continued_trial_has_the_rates_of_one_that_was_built_that_way(lab, schedule):
    first = lab.run(TUNED, 4, {"lr": 0.01, "schedule": schedule})
    continued = lab.resume(first, "hyperparameters.lr=0.04", LONGER)
    straight = lab.run(TUNED, 8, {"lr": 0.04, "schedule": schedule})
    assert continued.journal("lr")[4:] == straight.journal("lr")[4:]
    assert continued.journal("settings")[4:] == straight.journal("settings")[4:]
    assert "The learning rate of optimizers/0 goes from" in continued.log


@pytest.mark.parametrize("schedule", ["cosine", "lambda"])
def test_a_schedule_follows_a_length_that_has_grown_and_stays_exact_afterwards(lab, schedule):
    def continued(**data):
        return lab.resume(lab.run(TUNED, 4, {"lr": 0.01, "schedule": schedule}, data=data), LONGER)

    calm, straight = continued(), lab.run(TUNED, 8, {"lr": 0.01, "schedule": schedule})
    assert calm.journal("lr")[4:] == straight.journal("lr")[4:]
    paused = continued(pause_at=[6])
    paused.assert_equals(calm)
    assert paused.log.count("The learning rate of") == 1


def test_a_longer_warm_up_keeps_what_a_plateau_has_taken_off(lab):
    hparams = {"lr": 0.01, "schedule": "plateau", "warms_up": True}
    continued = lab.resume(lab.run(TUNED, 4, hparams), LONGER)
    assert continued.journal("lr")[4:] == pytest.approx(lab.run(TUNED, 8, hparams).journal("lr")[4:])


def test_a_hand_written_schedule_in_wrap_state_starts_afresh_and_follows_a_change(lab):
    first = lab.run(TUNED, 2, {"lr": 0.01, "schedule": "as_state"})
    warm = lab.run(TUNED, 4, {"lr": 0.1, "schedule": "as_state"}, start=warm_start(first.final))
    assert warm.journal("lr") == pytest.approx([0.1, 0.075, 0.05, 0.025])
    assert lab.resume(first, "hyperparameters.lr=0.08", LONGER).journal("lr")[3:5] == pytest.approx([0.05, 0.04])


def test_numbers_that_derive_from_a_hyperparameter_follow_it(lab):
    first = lab.run(TUNED, 2, {"lr": 0.01})
    for weights_only in (False, True):
        warm = lab.run(TUNED, 1, {"lr": 0.01, "scale": 4}, start=warm_start(first.final, weights_only=weights_only))
        assert warm.journal("derived") == [[8, 0.25]]
    assert lab.resume(first, "hyperparameters.scale=4", LONGER).journal("derived")[1:3] == [[2, 1], [8, 0.25]]


def test_an_attribute_that_is_not_saved_is_not_recorded(lab):
    lab.check_exact(TUNED, 4, {"lr": 0.01, "schedule": "in_a_callback"}, pause_at=[2])


def test_a_hand_written_scheduler_is_known_by_its_neighbour_in_an_export(tmp_path):
    states = [{"last_epoch": 4, "T_max": 8}, {"steps": 4}]
    torch.save({"model": {"w": torch.ones(2)}, "lr_scheduler": states}, tmp_path / "saved.pt")
    assert list(open_checkpoint(tmp_path / "saved.pt", False).of_kind("lr_schedulers").values()) == states


@pytest.mark.parametrize("keys", [{"batches": 3}, {"data": {"pause_at": [3], "raise_at": 4}, "expect": "ERROR"}])
def test_no_report_mixes_old_and_new_hyperparameters(lab, keys):
    first = lab.run(TUNED, hparams={"lr": 0.01}, scheduling_unit=100, **keys)
    continued = lab.resume(first, "hyperparameters.lr=0.04", LONGER, "data={pause_at: [5]}")
    assert continued.history("lr") == [(3, pytest.approx(0.01)), (8, pytest.approx(0.04))]


def test_only_the_settings_that_are_built_differently_change(lab):
    first = lab.run(TUNED, 2, {"lr": 0.01, "schedule": "by_hand", "options": {"eps": 1e-8}, "decay": 0.9})
    overrides = "hyperparameters.options={eps: 1e-8, weight_decay: 0.5, amsgrad: true}", "hyperparameters.decay=0.5"
    continued = lab.resume(first, *overrides, LONGER)
    assert continued.journal("lr")[2] == 0.0025
    assert continued.journal("settings")[2] == {"betas": [0.9, 0.999], "weight_decay": 0.5, "eps": 4e-8}
    assert continued.journal("average")[2] == {"decay": 0.5, "updates": 2}
    assert "optimizers/0 (group 0) weight_decay was 0 and is now 0.5." in continued.log


def test_a_warm_started_search_has_its_own_settings_and_schedule(lab):
    hparams = {"lr": 0.01, "schedule": "step", "optimizer": "RMSprop"}
    source = lab.run(TUNED, 4, hparams).final
    grid = hparams | {"lr": {"type": "categorical", "vals": [0.1, 0.001]}, "options": {"momentum": 0.9}}
    results = lab.search(TUNED, 3, grid, searcher={"name": "grid"}, start=warm_start(source))
    assert [result.journal("lr") for result in results] == [[0.1, 0.1, 0.05], [0.001, 0.001, 0.0005]]
    assert "optimizers/0 (group 0) momentum was 0 and is now 0.9." in results[0].log


@pytest.mark.parametrize("schedule", [None, "cosine"])
def test_a_checkpoint_without_a_record_tells_through_its_hyperparameters(lab, schedule):
    copy = shutil.copytree(lab.run(TUNED, 4, {"lr": 0.01, "schedule": schedule}).final, lab.folder / "copy")
    without_its_record(copy)
    hparams = {"lr": 0.04, "schedule": schedule}
    resumed = lab.run(TUNED, 8, hparams, start=resume_from(copy))
    assert resumed.journal("lr") == lab.run(TUNED, 8, hparams).journal("lr")[4:]


def test_another_tools_scheduler_tells_how_the_rate_was_built(lab):
    result = lab.run("samples:Sample", 13, {"lr": 0.5}, start=resume_from(sample("lightning")))
    assert result.journal("start")[0]["lr"] == [[0.125]]
    assert "optimizers/0 (group 0) lr was 0.01 and is now 0.5." in result.log


def test_a_rate_that_does_not_tell_holds_until_the_trial_is_built_differently(lab):
    source = lab.run(TUNED, 2, {"lr": 0.01}).final
    model = torch.nn.Sequential(
        torch.nn.Linear(3, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(), torch.nn.Linear(8, 1)
    )
    model.register_buffer("temperature", torch.tensor(1.0))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path := source.parent / "theirs.pt")
    first = lab.run(TUNED, 4, {"lr": 0.5}, start=resume_from(path, at_batch=2), data={"pause_at": [3]})
    assert "lr keeps its saved 0.003, which overrules the trial's 0.5" in first.log
    continued = lab.resume(first, "hyperparameters.lr=0.1", "searcher.max_length.batches=5")
    assert continued.journal("lr") == [0.003, 0.003, 0.1]


def test_records_compare_and_merge_by_setting():
    before = plain({"T_max": 4, "last_epoch": 0, "betas": (0.9, 0.99), "gone": 1, "inner": [{"gamma": 0.5}]})
    fresh = {"T_max": 8, "last_epoch": 0, "betas": (0.9, 0.999), "inner": [{"gamma": 0.5}]}
    assert [change.name for change in changes(before, plain(fresh))] == ["T_max", "betas"]
    saved = {"T_max": 4, "last_epoch": 4, "betas": (0.85, 0.99), "inner": [{"gamma": 0.1}]}
    assert merged(saved, fresh, before, plain(fresh)) == saved | {"T_max": 8, "betas": (0.85, 0.999)}


def test_saved_values_tell_of_constants_and_of_hyperparameters():
    saved, built = {"T_max": 4, "eps": 1e-6, "decay": 0.1}, {"T_max": 8, "eps": 1e-8, "decay": 0.2}
    assert inferred_record(saved, built, [Change("wd", 0.1, 0.2)]) == {"T_max": 4, "eps": 1e-8, "decay": 0.1}
