"""A part never starts afresh while the checkpoint has state of its kind, in the file or beside it."""

import copy
import importlib
import json
import random
import types

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from harness.checkpoint.errors import CheckpointError
from harness.checkpoint.format.saved_state import SavedState
from harness.checkpoint.restore.leftovers import Leftovers
from harness.checkpoint.state.models import ModelWeights
from harness.checkpoint.state.objects import ObjectState, ScalerState, SchedulerState
from harness.checkpoint.state.state_map import StateMap
from tests.support.lab import TRIALS, resume_from, warm_start
from tests.support.restoring import restore

slow = pytest.mark.slow
TRIAL = "averaging:Averaging"
LIGHTNING = {"pytorch-lightning_version": "2"}


@pytest.fixture
def trials(monkeypatch):
    monkeypatch.syspath_prepend(TRIALS)
    return importlib.import_module("averaging")


@pytest.fixture
def saver(trials):
    """Another tool's objects, after one step."""
    model, average = trials.network(), trials.network()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.rand(2, 3)).sum().backward()
    optimizer.step()
    return types.SimpleNamespace(
        model=model.state_dict(),
        optimizer=optimizer.state_dict(),
        ema=average.state_dict(),
        shadow=[parameter.detach() for parameter in average.parameters()],
        spare=trials.network().state_dict(),
    )


@pytest.fixture
def live(trials, tmp_path):
    """A trial's model and optimizer. Its `restore` writes files, and restores the first with more parts."""
    model = trials.network()
    optimizer = torch.optim.Adam(model.parameters())

    def restore_files(files, parts=None, given=None, attributes=None):
        write(tmp_path, files)
        parts = {name: as_part(name, thing) for name, thing in (parts or {}).items()}
        return restore(tmp_path / (given or next(iter(files))), model, optimizer, parts, attributes)

    return types.SimpleNamespace(model=model, optimizer=optimizer, restore=restore_files)


def as_part(name, thing):
    kinds = {"models": ModelWeights, "lr_schedulers": SchedulerState, "scaler": ScalerState}
    return kinds.get(name.partition("/")[0], ObjectState)(thing)


def write(folder, files):
    for name, state in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".json":
            path.write_text(json.dumps(state))
        elif path.suffix == ".safetensors":
            safetensors.torch.save_file(state, path)
        else:
            torch.save(state, path)


def prefixed(prefix, state):
    return {prefix + name: value for name, value in state.items()}


def are_equal(tensors, others):
    return all(torch.equal(one, other) for one, other in zip(tensors, others, strict=True))


def in_file(**entries):
    return lambda s: {"last.pt": {"state_dict": s.model} | {key: make(s) for key, make in entries.items()}}


def shadowed(s):
    return {"decay": 0.9, "num_updates": 7, "shadow_params": s.shadow, "collected_params": None}


def averaged(s):
    return {"n_averaged": torch.tensor(7)} | prefixed("module.", s.ema)


def dotless(s):
    buffers = {name.replace(".", ""): s.ema[name] for name in s.ema if name.endswith(("weight", "bias"))}
    return buffers | {"num_updates": torch.tensor(7)}


WITH_A_COUNT = {
    "shadow parameters": in_file(ema=shadowed),
    "AveragedModel": in_file(swa_model=averaged),
    "AveragedModel under any key": in_file(slow=averaged),
    "a dict around it": in_file(model_ema=lambda s: {"module": s.ema, "updates": 7}),
    "beside the online model": in_file(
        ema=lambda s: prefixed("online_model.", s.model) | prefixed("ema_model.", s.ema) | {"step": torch.tensor(7)}
    ),
    "names without dots": lambda s: {
        "a.ckpt": LIGHTNING | {"state_dict": prefixed("model.", s.model) | prefixed("model_ema.", dotless(s))}
    },
    "a Lightning callback": lambda s: {
        "a.ckpt": LIGHTNING | {"state_dict": s.model, "callbacks": {"EMA{'warmup': 1}": shadowed(s), "Timer": {"t": 1}}}
    },
    "Lightning's WeightAveraging": lambda s: {
        "a.ckpt": LIGHTNING
        | {"state_dict": s.ema, "current_model_state": s.model, "averaging_state": {"n_averaged": torch.tensor(7)}}
    },
    "registered with Accelerate": lambda s: {"model.safetensors": s.model, "custom_checkpoint_0.pkl": shadowed(s)},
    "diffusers' folders": lambda s: {
        "unet/diffusion_pytorch_model.safetensors": s.model,
        "unet_ema/diffusion_pytorch_model.safetensors": s.ema,
        "unet_ema/config.json": {"optimization_step": 7, "_class_name": "UNet"},
    },
}
WITHOUT_A_COUNT = {
    "timm": in_file(state_dict_ema=lambda s: s.ema),
    "with the best weights": in_file(best_model=lambda s: s.spare, ema_state_dict=lambda s: prefixed("module.", s.ema)),
    "a list": in_file(ema_params=lambda s: s.shadow),
    "a step in the names": lambda s: {"a.pt": s.model | prefixed("model_ema.", s.ema)},
    "a step on both": lambda s: {"a.pt": prefixed("model.", s.model) | prefixed("model_ema.", s.ema)},
    "a mark in the names": lambda s: {"a.safetensors": s.model | prefixed("ema_", s.ema)},
    "a file": lambda s: {"model.pt": s.model, "ema.pt": s.ema},
    "a file with a list": lambda s: {"model.pt": s.model, "ema.pt": s.shadow},
    "a safetensors file": lambda s: {"model.safetensors": s.model, "model_ema.safetensors": s.ema},
    "its step's file": lambda s: {"model010.pt": s.model, "ema_0.99_010.pt": s.ema, "ema_0.99_020.pt": s.spare},
    "the best step's file": lambda s: {"best.pt": s.model, "best_ema.pt": s.ema, "last.pt": s.spare, "ema.pt": s.spare},
}
AVERAGES = WITH_A_COUNT | WITHOUT_A_COUNT


@pytest.mark.parametrize("way", AVERAGES)
@pytest.mark.parametrize(
    ("part", "attribute"), [("objects/ema", ""), ("objects/lagging", ""), ("models/1", "ema"), ("models/1", "lagging")]
)
def test_an_average_reaches_a_copy_of_the_model(live, saver, way, part, attribute):
    average = copy.deepcopy(live.model)
    live.restore(AVERAGES[way](saver), {part: average}, attributes={"models/1": attribute})
    assert are_equal(average.parameters(), saver.shadow)
    assert are_equal(live.model.state_dict().values(), saver.model.values())


@pytest.mark.parametrize("way", WITH_A_COUNT)
@pytest.mark.parametrize(("form", "counter"), [("swa", "n_averaged"), ("shadow", "num_updates")])
def test_an_average_keeps_its_count_of_updates(live, saver, trials, way, form, counter):
    average = trials.FORMS[form](live.model)
    live.restore(WITH_A_COUNT[way](saver), {"objects/ema": average})
    assert are_equal(average.parameters(), saver.shadow)
    assert average.state_dict()[counter] == 7


@pytest.mark.parametrize(
    ("files", "form", "fault"),
    [
        (WITHOUT_A_COUNT["timm"], "swa", '"state_dict_ema" cannot be used for it: it has no value for n_averaged'),
        (in_file(ema=lambda s: s.ema), "shadow", "it has no value for num_updates"),
        (in_file(model_ema=lambda s: nn.Linear(9, 9).state_dict()), "copy", "other names or shapes"),
        (in_file(ema_1=lambda s: s.ema, ema_2=lambda s: s.spare), "copy", '"ema_2" fits as well'),
        (in_file(emas=lambda s: [s.ema, s.spare]), "copy", '"emas.1" fits as well'),
        (in_file(critic=lambda s: s.spare), "copy", "the names do not tell"),
        (lambda s: {"model.pt": s.model, "ema.pt": nn.Linear(1, 1)}, "copy", "ema.pt .* holds pickled objects"),
    ],
)
def test_an_average_that_cannot_be_matched_is_refused(live, saver, trials, files, form, fault):
    before = copy.deepcopy(live.model)
    with pytest.raises(CheckpointError, match=f"(?s)objects/ema would start afresh.*{fault}.*pass --weights-only"):
        live.restore(files(saver), {"objects/ema": trials.FORMS[form](live.model)})
    assert are_equal(live.model.parameters(), before.parameters())


def test_each_of_two_averages_goes_to_its_namesake(live, saver):
    one, other = copy.deepcopy(live.model), copy.deepcopy(live.model)
    files = in_file(D_ema=lambda s: s.spare, G_ema=lambda s: s.ema)(saver)
    live.restore(files, {"objects/ema_generator": one, "objects/ema_discriminator": other})
    assert are_equal(one.state_dict().values(), saver.ema.values())
    assert are_equal(other.state_dict().values(), saver.spare.values())


@pytest.mark.parametrize(
    "files",
    [
        in_file(best_model=lambda s: s.spare, avg_loss=lambda s: 0.3, ema=lambda s: None),
        in_file(opt=lambda s: {"lr": 0.1}, scheduler=lambda s: "cosine", config=lambda s: {"scheduler": {"done": 3}}),
        lambda s: {"model_1.pt": s.model, "model_2.pt": s.spare, "ema_2.pt": s.ema, "optimizer_2.pt": s.optimizer},
        lambda s: {"model_1.pt": s.model, "model_2.pt": s.spare, "optimizer.pt": s.optimizer},
        lambda s: {"model_1.pt": s.model, "optimizer_2_rank0.pt": s.optimizer},
        lambda s: {"best.pt": s.model, "last.pt": s.spare, "optimizer.pt": s.optimizer},
        lambda s: {"resnet.pt": s.model, "vit.pt": s.spare, "vit_optimizer.pt": s.optimizer},
        lambda s: {"model.pt": s.model, "checkpoint.pt": {"model": s.spare, "ema": s.ema, "optimizer": s.optimizer}},
        lambda s: {"model.pt": s.model, "with_ema.pt": {"model": s.spare, "ema": s.ema, "optimizer": s.optimizer}},
        lambda s: {"model.safetensors": s.model, "pytorch_model.bin": s.model, "checkpoint-5/optimizer.pt": {}},
        lambda s: {"model.pt": s.model, "run_with_ema/1.pt": s.ema, "run_with_ema/2.pt": s.ema},
        lambda s: {"model.pt": s.model, "scheduler/scheduler_config.json": {}, "scheduler_config.json": {"a": 1}},
    ],
)
def test_what_the_checkpoint_does_not_have_starts_afresh(live, saver, trials, files):
    parts = {"objects/average": copy.deepcopy(live.model), "lr_schedulers/0": trials.Warmup(live.optimizer)}
    assert live.restore(files(saver), parts).missing == ["optimizers/0", *parts]


def test_an_average_that_the_trial_does_not_keep_is_unused(live, saver):
    assert live.restore(WITHOUT_A_COUNT["a step in the names"](saver)).unused == ['"model_ema"']


@pytest.mark.parametrize("part", ["lr_schedulers/0", "objects/rate"])
@pytest.mark.parametrize(
    "files",
    [
        in_file(lr_scheduler=lambda s: {"done": 7}),
        in_file(trainer=lambda s: {"sched": {"done": 7}, "epoch": 1}),
        lambda s: {"model.safetensors": s.model, "scheduler.pt": {"done": 7}},
        lambda s: {"model.safetensors": s.model, "scheduler.json": {"done": 7}},
        lambda s: {"model.safetensors": s.model, "training_state.pt": {"scheduler": {"done": 7}}},
    ],
)
def test_a_schedule_without_torchs_keys(live, saver, trials, part, files):
    schedule = trials.Warmup(live.optimizer)
    live.restore(files(saver), {part: schedule})
    assert schedule.done == 7


def test_a_schedule_of_another_form_is_refused(live, saver):
    schedule = torch.optim.lr_scheduler.StepLR(live.optimizer, 3)
    with pytest.raises(CheckpointError, match='lr_schedulers/0 would start afresh, and "lr_scheduler" cannot'):
        live.restore(in_file(lr_scheduler=lambda s: {"t_initial": 9})(saver), {"lr_schedulers/0": schedule})


@pytest.mark.parametrize(
    ("weights", "beside"),
    [
        ("model.safetensors", "optimizer.pt"),
        ("resnet50.pt", "opt.pth"),
        ("5.pt", "5.pt.optim"),
        ("model_5.pt", "training_state_5.pt"),
    ],
)
def test_an_optimizer_and_a_scaler_beside_the_weights(live, saver, weights, beside):
    scaler, grown = torch.amp.GradScaler("cpu"), torch.amp.GradScaler("cpu", init_scale=8.0).state_dict()
    files = {beside: saver.optimizer, "scaler.pt": grown}
    if "state" in beside:
        files = {beside: {"optimizer": saver.optimizer, "amp": grown}}
    report = live.restore({weights: saver.model} | files, {"scaler": scaler})
    assert torch.equal(live.optimizer.state[live.model[0].bias]["exp_avg"], saver.optimizer["state"][1]["exp_avg"])
    assert (scaler.get_scale(), report.missing) == (8.0, [])


@pytest.mark.parametrize("given", ["model.safetensors", "."])
@pytest.mark.parametrize(
    "shard",
    [
        "optimizer_rank{}.pt",
        "rank{}-of-2-optimizer.pt",
        "optimizer.pt_{}",
        "optimizer_{}.pt",
        "global_step3/zero_pp_rank_{}_mp_rank_00_optim_states.pt",
    ],
)
def test_optimizer_shards_that_cannot_be_read_are_refused(live, saver, shard, given):
    files = {"model.safetensors": saver.model, "trainer_state.json": {"global_step": 3}}
    files |= {shard.format(rank): saver.optimizer for rank in range(2)}
    with pytest.raises(CheckpointError, match=r"(?s)optimizers/0 would start afresh.*--weights-only"):
        live.restore(files, given=given)


@pytest.mark.parametrize(
    "files",
    [
        in_file(optimizer_shards=lambda s: [s.optimizer, s.optimizer]),
        in_file(moments=lambda s: s.optimizer["state"]),
        lambda s: {"model.pt": s.model, "rank0.pt": {"opt": s.optimizer}, "rank1.pt": {"opt": s.optimizer}},
        lambda s: {"100_net_G.pth": s.model, "100.state": {"optimizers": [s.optimizer]}},
        lambda s: {"resnet.pt": s.model, "vit.pt": s.spare, "optimizer.pt": s.optimizer},
    ],
)
def test_optimizer_state_in_another_form_or_of_doubtful_origin_is_refused(live, saver, files):
    with pytest.raises(CheckpointError, match=r"(?s)optimizers/0 would start afresh.*--weights-only"):
        live.restore(files(saver))


def test_a_folder_of_steps_with_a_file_for_each_part(live, saver):
    files = {"model_1.pt": saver.spare, "model_2.pt": saver.model, "ema_1.pt": saver.spare, "ema_2.pt": saver.ema}
    average = copy.deepcopy(live.model)
    report = live.restore(files | {"optimizer_2.pt": saver.optimizer}, {"objects/ema": average}, given=".")
    assert are_equal(average.parameters(), saver.shadow)
    assert report.missing == []


def test_a_file_that_was_used_is_not_listed_as_unused(live, saver):
    files = WITH_A_COUNT["registered with Accelerate"](saver) | {"notes.pt": {"a": 1}}
    report = live.restore(files, {"objects/ema": AveragedModel(live.model)}, given=".")
    assert "These files are not used: notes.pt." in report.adapted


def test_a_callback_is_known_by_its_state(live, saver, trials):
    def lightning(**callbacks):
        return {"a.ckpt": LIGHTNING | {"state_dict": saver.model, "callbacks": callbacks}}

    counter = trials.Warmup(None)
    assert "callbacks/tally" in live.restore(lightning(Timer={"t": 1}), {"callbacks/tally": counter}).missing
    with pytest.raises(CheckpointError, match="callbacks/Tally cannot be used for it: it lacks done"):
        live.restore(lightning(Tally={"count": 7}), {"callbacks/tally": counter})
    live.restore(lightning(Counter={"done": 7}), {"callbacks/tally": counter})
    assert counter.done == 7


def test_an_object_that_cannot_load_its_namesake_names_the_flag(live, saver):
    tally = types.SimpleNamespace(state_dict=lambda: {"done": 0}, load_state_dict=lambda state: state["done"])
    with pytest.raises(CheckpointError, match=r"objects/tally lacks 'done'.*--weights-only"):
        live.restore(in_file(tally=lambda s: {"count": 7})(saver), {"objects/tally": tally})


def test_a_scheduler_that_is_wrapped_as_state_takes_an_older_torchs(live, saver):
    schedule = torch.optim.lr_scheduler.StepLR(live.optimizer, 3)
    older = {"step_size": 3, "gamma": 0.1, "base_lrs": [0.001], "last_epoch": 7, "verbose": False}
    live.restore(in_file(sched=lambda s: older)(saver), {"objects/rate": schedule})
    assert schedule.last_epoch == 7


def test_renamed_generators_are_known_by_their_form(tmp_path):
    saved = {"objects/a": random.Random(1).getstate(), "objects/b": torch.Generator().manual_seed(1).get_state()}
    state = StateMap({"objects/c": ObjectState(torch.Generator()), "objects/d": ObjectState(random.Random())}, {})
    parts = Leftovers(SavedState(tmp_path, ""), state, {}, is_exact=True, is_a_warm_start=False).share_out(saved, dict)
    assert parts == {"objects/c": saved["objects/b"], "objects/d": saved["objects/a"]}


def test_an_adapter_is_refused_by_a_model_that_has_none(live, saver):
    with pytest.raises(CheckpointError, match=r"holds a PEFT adapter.*give it to peft\.get_peft_model"):
        live.restore({"run/checkpoint-1/adapter_model.safetensors": saver.ema}, given="run")


FSDP = {"resources": {"slots_per_trial": 2}, "runtime": {"backend": "fsdp"}}


@pytest.mark.parametrize(
    ("hparams", "keys"),
    [
        ({"wrapping": None}, {}),
        pytest.param({"wrapping": None, "form": "dict"}, {}, marks=slow),
        pytest.param({"wrapping": None, "form": "holder"}, {}, marks=slow),
        pytest.param({"wrapping": None, "form": "shadow"}, {}, marks=slow),
        pytest.param({"wrapping": None, "form": "callback"}, {}, marks=slow),
        pytest.param({"wrapping": "model", "name": "lagging"}, {}, marks=slow),
        pytest.param({"form": "shadow"}, FSDP, marks=slow),
        pytest.param({"wrapping": None}, FSDP, marks=slow),
    ],
    ids=str,
)
def test_a_trial_goes_on_with_the_state_beside_the_weights(lab, saver, hparams, keys):
    files = {"model.pt": saver.model, "ema.pt": shadowed(saver), "optimizer.pt": saver.optimizer}
    write(lab.folder / "saved", files | {"scheduler.pt": {"done": 7}, "rng_state.pth": {"cpu": torch.get_rng_state()}})
    start = resume_from(lab.folder / "saved/model.pt", at_batch=7)
    result = lab.run(TRIAL, 9, hparams | {"schedule": True}, start=start, **keys)
    assert result.journal("average")[0] == [tensor.tolist() for tensor in saver.shadow]
    assert (result.journal("moments")[0], result.journal("lr")[1]) == (6, 0.008)
    assert "afresh: rng." not in result.log


def test_the_flag_that_a_refusal_names_goes_on(lab, saver):
    write(lab.folder, {"a.pt": {"model": saver.model, "global_step": 3, "model_ema": saver.ema}})
    keys = {"trial": TRIAL, "batches": 4, "hparams": {"form": "swa", "wrapping": "model"}}
    failed = lab.run(**keys, start=resume_from(lab.folder / "a.pt"), expect="ERROR")
    assert "pass --weights-only" in failed.trial["message"]
    assert "Traceback" not in failed.log
    assert len(lab.run(**keys, start=resume_from(lab.folder / "a.pt", weights_only=True)).journal("batch")) == 1


@slow
def test_a_warm_start_leaves_a_schedule_that_does_not_fit(lab, saver):
    write(lab.folder, {"a.pt": {"model": saver.model, "scheduler": {"t_initial": 3}, "model_ema": saver.ema}})
    result = lab.run(TRIAL, 2, {"schedule": True}, start=warm_start(lab.folder / "a.pt"))
    assert result.journal("average")[0] == [tensor.tolist() for tensor in saver.shadow]
    assert result.journal("lr")[1] == 0.001


@slow
def test_a_warm_start_leaves_the_trial_its_own_teacher(lab, saver):
    write(lab.folder, {"a.pt": {"model": saver.model, "teacher": saver.ema}})
    keys = {"trial": TRIAL, "batches": 1, "hparams": {"name": "teacher", "wrapping": None}}
    saved = [tensor.tolist() for tensor in saver.shadow]
    assert lab.run(**keys, start=warm_start(lab.folder / "a.pt")).journal("average") != [saved]
    assert lab.run(**keys, start=resume_from(lab.folder / "a.pt", at_batch=0)).journal("average") == [saved]


@slow
@pytest.mark.parametrize("form", ["copy", "shadow"])
def test_our_own_checkpoint_follows_a_renamed_object(lab, form):
    straight, first = (lab.run(TRIAL, batches, {"form": form, "name": "ema"}) for batches in (6, 3))
    elsewhere = lab.run(TRIAL, 6, {"form": form, "name": "lagging"}, start=resume_from(first.final))
    continued = lab.resume(first, "searcher.max_length.batches=6", "hyperparameters.name=lagging")
    assert elsewhere.journal("average") == straight.journal("average")[3:]
    assert continued.journal("average") == straight.journal("average")
    assert "so unused" not in continued.log


@slow
def test_our_own_checkpoint_is_refused_if_the_renamed_object_does_not_fit(lab):
    first = lab.run(TRIAL, 3, {"form": "copy", "name": "ema"})
    changes = "searcher.max_length.batches=6", "hyperparameters.name=swa", "hyperparameters.form=swa"
    message = lab.resume(first, *changes, expect="ERROR").trial["message"]
    assert f"--resume-from {first.final} --weights-only" in message
