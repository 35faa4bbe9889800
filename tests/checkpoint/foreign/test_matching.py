"""Matching needs no process of its own, so these pair saved dicts with live modules directly."""

import collections
import functools

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

from harness.checkpoint.errors import CheckpointError
from harness.checkpoint.format.lazy_tensor import Loader
from harness.checkpoint.restore.opening import open_checkpoint
from harness.checkpoint.restore.pairing import under_live_names
from harness.checkpoint.state.models import ModelWeights
from harness.checkpoint.state.names import named_parameters
from harness.checkpoint.state.objects import ObjectState, SchedulerState
from harness.checkpoint.state.optimizers import OptimizerState
from harness.checkpoint.state.state_map import StateMap

pytestmark = pytest.mark.oldest_torch


def children(**modules):
    return nn.Sequential(collections.OrderedDict(modules))


def network():
    return children(body=children(first=nn.Linear(2, 3), module=nn.Linear(3, 3)), head=nn.Linear(3, 1))


@pytest.fixture
def restore(tmp_path):
    def restore(state, *models, optimizer=None, scheduler=None, attributes=(), more_parts=None):
        path = tmp_path / "saved.pt"
        if state is not None:
            torch.save(state, path)
        parts = {f"models/{index}": ModelWeights(model) for index, model in enumerate(models)}
        if optimizer:
            parts["optimizers/0"] = OptimizerState(optimizer, functools.partial(named_parameters, models, [optimizer]))
        if scheduler:
            parts["lr_schedulers/0"] = SchedulerState(scheduler)
        live, saved = StateMap(parts | (more_parts or {}), {}), open_checkpoint(path)
        plan = live.match(
            under_live_names(saved, live, {f"models/{i}": name for i, name in enumerate(attributes)}),
            Loader(torch.device("cpu"), {}, False),
            path,
            False,
        )
        plan.apply()
        plan.report.adapted += saved.notes
        return plan.report

    return restore


def same_weights(one, other):
    return all(torch.equal(a, b) for a, b in zip(one.parameters(), other.parameters(), strict=True))


def trained(model, kind=torch.optim.Adam, **settings):
    optimizer = kind(model.parameters(), **settings)
    model(torch.ones(1, 2)).sum().backward()
    optimizer.step()
    return optimizer


RENAMES = {
    "bare": lambda name: name,
    "ddp": lambda name: f"module.{name}",
    "ddp over compile": lambda name: f"module._orig_mod.{name}",
    "twice": lambda name: f"module.module.{name}",
    "attribute": lambda name: f"model.net.{name}",
    "mid-key": lambda name: name.replace("body.", "body.module.").replace("head.", "head._checkpoint_wrapped_module."),
    "fsdp": lambda name: "_fsdp_wrapped_module." + name.replace("first.", "first._fsdp_wrapped_module."),
}
WRAPPERS = {
    "bare": lambda model: model,
    "parallel": nn.DataParallel,
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "own module child": lambda model: children(module=model),
    "attribute": lambda model: children(backbone=model),
}


@pytest.mark.parametrize("rename", RENAMES)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_prefixes_come_and_go_on_either_side(restore, rename, wrapper):
    saver, loader = network(), network()
    optimizer, fresh = trained(saver), torch.optim.Adam(loader.parameters())
    names = [RENAMES[rename](name) for name, _ in saver.named_parameters()]
    by_name = {
        "state": dict(zip(names, optimizer.state.values(), strict=True)),
        "param_groups": [optimizer.state_dict()["param_groups"][0] | {"params": sorted(names)}],
    }
    weights = {RENAMES[rename](name): value for name, value in saver.state_dict().items()}
    restore({"model": weights, "optimizer": by_name}, WRAPPERS[wrapper](loader), optimizer=fresh)
    assert same_weights(saver, loader)
    for old, new in zip(saver.parameters(), loader.parameters(), strict=True):
        assert torch.equal(optimizer.state[old]["exp_avg"], fresh.state[new]["exp_avg"])


def test_a_real_module_child_is_told_from_ddps_prefix(restore):
    def ambiguous():
        layer = nn.Linear(2, 2)
        layer.module = nn.Linear(2, 2)
        return layer

    saver, loader = ambiguous(), ambiguous()
    restore({f"module.{name}": value for name, value in saver.state_dict().items()}, loader)
    assert same_weights(saver, loader)


def test_a_lightning_module_is_shared_out_among_the_models(restore):
    whole = children(ema=network(), generator=network(), critic=nn.Linear(5, 1), loss=nn.BatchNorm1d(1))
    generator, critic = network(), nn.Linear(5, 1)
    report = restore({"pytorch-lightning_version": "2", "state_dict": whole.state_dict()}, critic, generator)
    assert same_weights(whole.generator, generator)
    assert same_weights(whole.critic, critic)
    assert report.unused == ['"ema"', '"loss"']


def test_a_model_that_is_only_part_of_the_saved_one_changes_nothing(restore):
    body = network().body
    before = [parameter.clone() for parameter in body.parameters()]
    with pytest.raises(CheckpointError, match=r"unexpected +models/0/head.weight +\[1, 3\] +-"):
        restore(network().state_dict(), body)
    assert all(map(torch.equal, before, body.parameters()))


def test_tied_weights(restore, tmp_path):
    def tied():
        model = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 4, bias=False))
        model[1].weight = model[0].weight
        return model

    saver, loader = tied(), tied()
    safetensors.torch.save_model(saver, tmp_path / "saved.pt")
    restore(None, loader)
    assert same_weights(saver, loader)
    with pytest.raises(CheckpointError, match="trained apart"):
        restore({"0.weight": torch.ones(4, 2), "1.weight": torch.zeros(4, 2)}, loader)


def test_listed_parameter_names_beat_their_order(restore):
    saver, loader = network(), network()
    optimizer = torch.optim.Adam(list(saver.named_parameters())[::-1])
    saver(torch.ones(1, 2)).sum().backward()
    optimizer.step()
    fresh = torch.optim.Adam(loader.parameters())
    restore({"model": saver.state_dict(), "optimizer": optimizer.state_dict()}, loader, optimizer=fresh)
    assert torch.equal(fresh.state[loader.head.weight]["exp_avg"], optimizer.state[saver.head.weight]["exp_avg"])


@pytest.mark.parametrize(
    ("build", "fault"),
    [
        (lambda parameters: torch.optim.Adam(parameters[::-1]), "misshapen"),
        (lambda parameters: torch.optim.Adam(parameters[:2]), r"groups of \[6\] parameters +groups of \[2\]"),
        (lambda parameters: torch.optim.SGD(parameters, momentum=0.9), "optimizer is of another kind"),
        (torch.optim.Adamax, "optimizer is of another kind"),
    ],
)
def test_an_optimizer_that_was_built_otherwise(restore, build, fault):
    saver, loader = network(), network()
    state = {"model": saver.state_dict(), "optimizer": trained(saver).state_dict()}
    with pytest.raises(CheckpointError, match=fault):
        restore(state, loader, optimizer=build(list(loader.parameters())))
    assert not same_weights(saver, loader)


def test_a_scheduler_of_another_kind(restore):
    saver, loader = network(), network()
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(trained(saver), 9)
    with pytest.raises(CheckpointError, match="scheduler is of another kind"):
        stepped = torch.optim.lr_scheduler.StepLR(trained(loader), 9)
        restore({"model": saver.state_dict(), "schedule": cosine.state_dict()}, loader, scheduler=stepped)


def test_how_the_saver_computed_its_steps_is_not_restored(restore):
    saver, loader = network(), network()
    state = trained(saver, lr=0.3).state_dict()
    state["param_groups"][0]["capturable"] = True
    optimizer = torch.optim.Adam(loader.parameters())
    restore({"model": saver.half().state_dict(), "optimizer": state}, loader, optimizer=optimizer)
    loader(torch.ones(1, 2)).sum().backward()
    optimizer.step()
    assert (optimizer.param_groups[0]["lr"], loader.head.weight.dtype) == (0.3, torch.float32)


def test_adams_state_in_adamw_is_reported(restore):
    saver, loader = network(), network()
    state = {"model": saver.state_dict(), "optimizer": trained(saver, weight_decay=0.5).state_dict()}
    assert restore(state, loader, optimizer=torch.optim.Adam(loader.parameters())).adapted == []
    (note,) = restore(state, loader, optimizer=torch.optim.AdamW(loader.parameters())).adapted
    assert "decoupled_weight_decay=False and is built with True" in note


def test_an_optimizer_whose_parameters_have_no_usable_ids(restore):
    loader = network()
    state = {"model": loader.state_dict(), "optimizer": {"state": {}, "param_groups": [{"params": [[1], [2]]}]}}
    with pytest.raises(CheckpointError, match=r"different +optimizers/0"):
        restore(state, loader, optimizer=torch.optim.Adam(loader.parameters()))


def test_the_best_weights_are_not_taken_for_the_last(restore):
    saver, loader = network(), network()
    restore({"best_model": network().state_dict(), "model": saver.state_dict()}, loader, attributes=["net"])
    assert same_weights(saver, loader)


@pytest.mark.parametrize(
    ("models", "optimizers", "rates"),
    [
        (("netG", "netD"), ("optimizerD", "optimizerG"), [0.2, 0.1]),
        (("generator", "discriminator"), ("d_optim", "g_optim"), [0.2, 0.1]),
        (("actor", "critic"), ("slow", "fast"), [0.1, 0.2]),
    ],
)
def test_optimizers_go_with_the_models_that_they_are_named_after(restore, models, optimizers, rates):
    state = {name: network().state_dict() for name in models}
    state |= {name: trained(network(), lr=rate).state_dict() for name, rate in zip(optimizers, (0.1, 0.2), strict=True)}
    loaders = [network(), network()]
    fresh = [torch.optim.Adam(model.parameters()) for model in loaders]
    names = functools.partial(named_parameters, loaders, fresh)
    parts = {f"optimizers/{index}": OptimizerState(each, names) for index, each in enumerate(fresh)}
    report = restore(state, *loaders, attributes=models, more_parts=parts)
    assert [each.param_groups[0]["lr"] for each in fresh] == rates
    assert any("the order decides" in note for note in report.adapted) == ("slow" in optimizers)


@pytest.mark.parametrize("attributes", [("model",), ("ema", "model"), ("perceptual", "model")])
def test_the_trained_weights_go_to_the_trained_model(restore, attributes):
    average, saver = network(), network()
    live = {name: nn.Conv1d(1, 1, 1) if name == "perceptual" else network() for name in attributes}
    restore(
        {"ema": {"model": average.state_dict()}, "state_dict": saver.state_dict()},
        *live.values(),
        attributes=attributes,
    )
    assert same_weights(saver, live["model"])
    assert "ema" not in live or same_weights(average, live["ema"])


def test_optimizers_and_schedulers_follow_their_owners(restore):
    savers, loaders = [network(), network()], [network(), network()]
    optimizers = [trained(model, lr=rate) for model, rate in zip(savers, (0.1, 0.2), strict=True)]
    schedulers = [torch.optim.lr_scheduler.StepLR(each, size) for each, size in zip(optimizers, (3, 7), strict=True)]
    state = {
        key: [each.state_dict() for each in things]
        for key, things in {"m": savers, "o": optimizers, "s": schedulers}.items()
    }
    fresh = [torch.optim.Adam(model.parameters()) for model in reversed(loaders)]
    stepped = [torch.optim.lr_scheduler.StepLR(each, 1) for each in fresh]
    names = functools.partial(named_parameters, loaders, fresh)
    parts = {f"optimizers/{index}": OptimizerState(each, names) for index, each in enumerate(fresh)}
    parts |= {f"lr_schedulers/{index}": SchedulerState(each) for index, each in enumerate(stepped)}
    restore(state, *loaders, more_parts=parts)
    assert [(each.optimizer.param_groups[0]["lr"], each.step_size) for each in stepped] == [(0.2, 7), (0.1, 3)]


def test_layers_in_another_order_are_reported(restore):
    saver, loader = children(q=nn.Linear(2, 2), k=nn.Linear(2, 2)), children(k=nn.Linear(2, 2), q=nn.Linear(2, 2))
    state = {"model": saver.state_dict(), "optimizer": trained(saver).state_dict()}
    report = restore(state, loader, optimizer=torch.optim.Adam(loader.parameters()))
    assert any("saved in another order" in note for note in report.adapted)


def test_a_wrapped_module_is_matched_like_a_model(restore):
    saver, ema = network(), children(module=network())
    parts = {"objects/ema": ObjectState(ema)}
    restore({"model": network().state_dict(), "ema": saver.state_dict()}, network(), more_parts=parts)
    assert same_weights(saver, ema)
    with pytest.raises(CheckpointError, match=r"missing +objects/ema/module.head.bias"):
        restore({"model": network().state_dict(), "ema": saver.body.state_dict()}, network(), more_parts=parts)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("flatten", [False, True])
def test_what_a_sharded_saver_does_to_optimizers_and_schedulers(restore, tmp_path, flatten):
    saver, loader = network(), network()
    for model in (saver, loader):
        model.head.requires_grad_(False)
    optimizer = trained(saver)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [12, 14])
    named = get_optimizer_state_dict(saver, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=flatten))
    dcp.save(
        {"model": saver.state_dict(), "optim": named, "sched": scheduler.state_dict()},
        checkpoint_id=tmp_path / "saved.pt",
    )
    fresh = torch.optim.Adam(loader.body.parameters())
    stepped = torch.optim.lr_scheduler.MultiStepLR(fresh, [1])
    restore(None, loader, optimizer=fresh, scheduler=stepped)
    assert stepped.milestones == scheduler.milestones
    assert torch.equal(
        fresh.state[loader.body.first.bias]["exp_avg"], optimizer.state[saver.body.first.bias]["exp_avg"]
    )
