"""Which checkpoint a folder of steps stands for."""

import os
import shutil

import pytest
import torch

from harness.checkpoint.errors import CheckpointError
from harness.checkpoint.restore.find_latest import locate
from tests.support.foreign_samples import sample

WEIGHTS = {"weight": torch.ones(2)}


def test_the_newest_complete_step_wins_by_number(tmp_path):
    for step in (9, 100, 200, 300):
        shutil.copytree(sample("transformers-trainer") / "checkpoint-12", tmp_path / f"checkpoint-{step}")
    shutil.copytree(tmp_path / "checkpoint-9", tmp_path / "tmp-checkpoint-400")
    shutil.copy(tmp_path / "checkpoint-9/model.safetensors", tmp_path)
    (tmp_path / "checkpoint-300/trainer_state.json").unlink()
    os.truncate(tmp_path / "checkpoint-200/optimizer.pt", 100)
    path, notes = locate(tmp_path)
    assert path.name == "checkpoint-100"
    assert ["lacks trainer_state.json" in notes[0], "optimizer.pt is cut short" in notes[1]] == [True, True]


@pytest.mark.parametrize(
    ("steps", "newest"),
    [
        ({"checkpoint_9.pt": 9, "checkpoint_10.pt": 10}, "checkpoint_10.pt"),
        ({"epoch=9-step=90.ckpt": 90, "epoch=10-step=100-v1.ckpt": 100}, "epoch=10-step=100-v1.ckpt"),
        ({"epoch=1-loss=0.91.ckpt": 0, "epoch=9-loss=0.12.ckpt": 0}, "epoch=9-loss=0.12.ckpt"),
        ({"e1_iter900_fp16.pt": 0, "e2_iter100_fp16.pt": 0}, "e2_iter100_fp16.pt"),
        ({"step_500.pt": 0, "step_9k.pt": 0}, "step_9k.pt"),
        ({"best.pt": 20, "epoch_9.pt": 90}, "epoch_9.pt"),
        ({"checkpoint.pt": 10, "checkpoint_90.pt": 90}, "checkpoint_90.pt"),
        ({"step_10/model.pt": 10, "step_9/model.pt": 9}, "step_10/model.pt"),
        ({"step=90.ckpt": 90, "last.ckpt": 95}, "last.ckpt"),
        ({"step_3/model.pt": 3, "last/model.pt": 6}, "last/model.pt"),
        ({"step_6/model.pt": 6, "last/model.pt": 3}, "step_6/model.pt"),
        ({"epoch_1/model.pt": 3, "latest.pt": 6}, "latest.pt"),
        ({"acc95_step3.pt": 3, "acc91_step6.pt": 6}, "acc91_step6.pt"),
        ({"loss=10.5_step3.pt": 3, "loss=2.25_step6.pt": 6}, "loss=2.25_step6.pt"),
        ({"loss_100.pt": 0, "loss_20.pt": 9}, "loss_20.pt"),
        ({"ckpt_3.pt": 3, "ckpt_6.pt": 6, "version_0/events": 0}, "ckpt_6.pt"),
    ],
)
def test_a_folder_of_files(tmp_path, steps, newest):
    for name, step in steps.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        torch.save({"model": WEIGHTS, "step": step}, tmp_path / name)
    assert locate(tmp_path)[0] == tmp_path / newest


def test_what_is_named_as_the_newest_is_not_passed_over_in_silence(tmp_path):
    (tmp_path / "step_3").mkdir()
    torch.save({"model": WEIGHTS, "step": 3}, tmp_path / "step_3/state.pt")
    torch.save(WEIGHTS, tmp_path / "final.pt")
    assert locate(tmp_path) == (tmp_path / "step_3/state.pt", ["Passed over final.pt, which tells no position."])


def test_files_that_cannot_be_ranked(tmp_path):
    for name in ("best.pt", "final.pt"):
        torch.save(WEIGHTS, tmp_path / name)
    with pytest.raises(CheckpointError, match=r"best\.pt, final\.pt\. Give one"):
        locate(tmp_path)


def test_a_folder_of_our_own_checkpoints(lab):
    result = lab.run(min_checkpoint_period={"batches": 2}, checkpoint_storage={"save_trial_latest": 9})
    assert locate(result.final.parent)[0] == result.final
