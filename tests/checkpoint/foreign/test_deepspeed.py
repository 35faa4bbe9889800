import json
import shutil

import pytest
import safetensors.torch
import torch
from torch import nn

from harness.checkpoint.errors import CheckpointError, DamagedCheckpoint
from harness.checkpoint.restore.find_latest import locate
from harness.checkpoint.restore.opening import open_checkpoint
from harness.checkpoint.state.objects import ObjectState
from tests.support.lab import resume_from
from tests.support.layouts import on, whole_tensors
from tests.support.paths import ROOT
from tests.support.restoring import restore

SAMPLES = ROOT / "tests/samples/deepspeed"
MOMENTS = ("exp_avg", "exp_avg_sq")
ON_THREE_RANKS = ["zero1-bf16", "zero1-bf16-optimizer", "zero2-fp16", "zero2-round-robin", "zero3-sub-groups"]


def expected(name):
    return safetensors.torch.load_file(SAMPLES / name / "expected.safetensors")


def built():
    """The model and the optimizer of the samples on three ranks."""
    layers = {"embed": nn.Embedding(5, 7), "frozen": nn.Linear(7, 7).requires_grad_(False), "body": nn.Linear(7, 7)}
    model = nn.ModuleDict(layers | {"norm": nn.LayerNorm(7), "head": nn.Linear(7, 5)})
    model.head.weight = model.embed.weight
    model.register_buffer("scale", torch.zeros(7))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [each for each in trained if each.ndim == ndim]} for ndim in (2, 1)]
    return model, torch.optim.AdamW(groups, lr=0.01)


@pytest.mark.parametrize("name", ON_THREE_RANKS)
def test_every_stage_gives_the_engines_own_weights_and_moments(name):
    model, optimizer = built()
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    restore(SAMPLES / name, model, optimizer, {"lr_schedulers/0": ObjectState(schedule)})
    found = {f"weights/{key}": value for key, value in model.state_dict().items() if key != "head.weight"}
    trained = [(key, each) for key, each in model.named_parameters() if each.requires_grad]
    found |= {f"{slot}/{key}": optimizer.state[each][slot] for key, each in trained for slot in MOMENTS}
    torch.testing.assert_close(found, expected(name), rtol=0, atol=0, check_dtype=False)
    assert [(each["lr"], each["weight_decay"]) for each in optimizer.param_groups] == [(0.005, 0.01), (0.005, 0)]
    assert schedule.last_epoch == open_checkpoint(SAMPLES / name).position.count == 3
    sum(each.sum() for _, each in trained).backward()
    optimizer.step()
    assert {state["step"].item() for state in optimizer.state.values()} == {4}


@pytest.mark.parametrize("name", ["zero2-round-robin", "zero3-sub-groups"])
def test_a_rank_reads_only_its_rows(name):
    (piece,) = open_checkpoint(SAMPLES / name).parts["models/0"]["body.weight"].pieces
    for rows in (range(1), range(2, 6), range(6, 7), range(3, 3)):
        assert torch.equal(piece.rows(rows), expected(name)["weights/body.weight"][rows.start : rows.stop])


def test_the_loss_scale_goes_on_from_where_it_was():
    state = open_checkpoint(SAMPLES / "zero2-fp16").parts["scaler"]
    assert (state["scale"], state["_growth_tracker"], state["backoff_factor"]) == (64, 3, 0.5)


def test_an_engine_without_zero_has_all_in_one_file():
    model, optimizer = built()
    assert restore(SAMPLES / "zero0/global_step3", model, optimizer).restored == ["models/0", "optimizers/0"]
    assert optimizer.state[model.body.weight]["step"] == 3


def test_an_elastic_checkpoint_gives_only_its_weights():
    model, optimizer = built()
    with pytest.raises(CheckpointError, match=r"(?s)elastic_checkpoint.*--weights-only"):
        restore(SAMPLES / "zero2-elastic", model, optimizer)
    restore(SAMPLES / "zero2-elastic", model)
    assert torch.equal(model.body.weight, expected("zero2-elastic")["weights/body.weight"])


def test_the_files_of_a_trainer_around_the_engine_count_too(tmp_path):
    folder = shutil.copytree(SAMPLES / "zero2", tmp_path / "checkpoint-3")
    (folder / "expected.safetensors").rename(folder / "model.safetensors")
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": 3}))
    torch.save({"last_epoch": 3, "base_lrs": [0.01, 0.01]}, folder / "scheduler.pt")
    saved = open_checkpoint(locate(tmp_path)[0])
    assert (saved.layout, list(saved.parts)) == ("DeepSpeed", ["models/0", "optimizers/0", "lr_schedulers/0"])
    assert (saved.position.source, saved.notes) == ("trainer_state.json: global_step", [])


def test_files_of_saves_on_different_numbers_of_ranks_are_refused(tmp_path):
    folder = shutil.copytree(SAMPLES / "zero2", tmp_path / "mixed")
    (file,) = folder.rglob("*zero_pp_rank_1_*optim_states.pt")
    shutil.copy(next((SAMPLES / "zero2-fp16").rglob(file.name)), file)
    with pytest.raises(CheckpointError, match="ranks 0 and 1 were saved by different numbers of ranks"):
        open_checkpoint(locate(folder)[0])


def test_a_missing_rank_or_another_parallelism_is_named(tmp_path):
    folder = shutil.copytree(SAMPLES / "zero3/global_step3", tmp_path / "step")
    moved = (folder / "zero_pp_rank_1_mp_rank_00_optim_states.pt").rename(tmp_path / "away")
    with pytest.raises(DamagedCheckpoint, match=r"zero_pp_rank_1_mp_rank_00_optim_states\.pt is missing"):
        open_checkpoint(folder)
    moved.rename(folder / "zero_pp_rank_0_mp_rank_01_optim_states.pt")
    with pytest.raises(CheckpointError, match="tensor, pipeline or expert parallelism"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("name", "ranks", "backend"),
    [("zero2", 1, None), ("zero3", 1, None), pytest.param("zero3", 4, "fsdp", marks=pytest.mark.slow)],
)
def test_a_trial_resumes_it_and_ends_where_deepspeed_did(lab, name, ranks, backend):
    keys = on(ranks, backend, {"global_batch_size": 8})
    result = lab.run("after_deepspeed:AfterDeepSpeed", 3, start=resume_from(SAMPLES / name), **keys)
    wanted, at_the_start = expected(name), whole_tensors(result.final)
    names = [key.removeprefix("step3/") for key in wanted if key.startswith("step3/")]
    for key in names:
        assert torch.equal(at_the_start[f"models/0/{key}"], wanted[f"step3/{key}"])
        for slot in MOMENTS:
            assert torch.equal(at_the_start[f"optimizers/0/state/models/0/{key}/{slot}"], wanted[f"{slot}/{key}"])
    at_the_end = whole_tensors(lab.resume(result, "searcher.max_length.batches=6").final)
    for key in names:
        torch.testing.assert_close(at_the_end[f"models/0/{key}"], wanted[f"step6/{key}"], rtol=0, atol=1e-6)
