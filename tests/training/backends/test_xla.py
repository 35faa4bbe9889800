"""What only XLA has. The tests in `tests/training/distributed` run on it as well."""

import itertools
import json
from pathlib import Path

import pytest

from harness import load_trial
from tests.support.lab import resume_from
from tests.support.layouts import assert_close, assert_same_bits, on, whole_tensors

pytestmark = pytest.mark.xla
each_mode = pytest.mark.parametrize("backend", ["xla", "xla_spmd"])
WEIGHT_AND_MOMENT = "models/0/2.weight", "optimizers/0/state/models/0/2.weight/exp_avg"
ADAM = {"optimizer": ["AdamW", {}]}


def meshed(backend="xla_spmd", hparams=None, data=2, model=2):
    return on(1, backend, hparams, mesh={"data": data, "model": model})


def tensors_of(result):
    return json.loads((result.final / "manifest.json").read_text())["tensors"]


@each_mode
@pytest.mark.parametrize("optimizer", [["AdamW", {}], ["SGD", {"momentum": 0.9}]])
def test_in_steady_state_a_batch_is_one_run_of_one_graph_and_reads_nothing_back(lab, backend, optimizer):
    periods = {"scheduling_unit": 8, "min_validation_period": {"batches": 8}, "min_checkpoint_period": {"batches": 8}}
    result = lab.run("libraries:Counts", 26, **meshed(backend, {"optimizer": optimizer}), **periods)
    compilations, runs, reads, fallbacks = zip(*result.journal("counters"), strict=True)
    assert compilations[3] == compilations[7] <= 3
    assert compilations[8] == compilations[-1]  # from the first validation and checkpoint on
    for first in (1, 9, 17):
        assert [later - earlier for earlier, later in itertools.pairwise(runs[first : first + 7])] == [1] * 6
        assert reads[first] == reads[first + 6]
    assert reads[8] > reads[7]
    assert fallbacks[-1] == []


@each_mode
def test_a_resume_is_exact_whatever_the_cadence_and_saves_xlas_generator(lab, monkeypatch, backend):
    monkeypatch.delenv("XLA_FLAGS")  # so that it also holds for the optimized code that users run
    straight, _ = lab.check_exact("libraries:Marked", pause_at=[1, 6], **meshed(backend))
    often = {"min_validation_period": {"batches": 1}, "checkpoint_policy": "all", "scheduling_unit": 1}
    assert lab.run("libraries:Marked", **meshed(backend), **often).learned() == straight.learned()
    assert isinstance(straight.learned()["rng"]["xla_rng_state"], int)
    assert [line for line in straight.log.splitlines() if "harness:" in line] == ["harness: Running on xla:0."]


@each_mode
def test_a_second_loss_is_resumed_before_the_first_step_at_the_end_of_that_epoch_and_later(lab, backend):
    storage = {"save_trial_latest": 20}
    keys = meshed(backend) | {"perform_initial_validation": True, "min_checkpoint_period": {"epochs": 1}}
    straight = lab.run("libraries:AddsALoss", 9, checkpoint_storage=storage, **keys)
    paths = {checkpoint["batches"]: checkpoint["path"] for checkpoint in straight.checkpoints}
    for batches, heads_with_state in ((0, 0), (3, 1), (6, 2)):
        state = whole_tensors(Path(paths[batches]), kinds="optimizers")
        assert sum(name.endswith(("first.bias/exp_avg", "second.bias/exp_avg")) for name in state) == heads_with_state
        resumed = lab.run("libraries:AddsALoss", 9, start=resume_from(paths[batches]), **keys)
        assert resumed.learned() == straight.learned()


def test_recurrent_and_normed_layers_and_a_tensors_hooks_reach_the_device(lab):
    assert_close(lab.run("libraries:Awkward", 3, **on(1, "xla")), lab.run("libraries:Awkward", 3, **on(1)))


@pytest.mark.parametrize("hook", [False, True])
def test_shardings_come_back_also_those_that_xla_chose(lab, hook):
    keys = meshed(hparams=ADAM | {"hook": hook})
    first = lab.run("libraries:CalmlyMarked", 3, **keys)
    saved = {name: entry["sharding"] for name, entry in tensors_of(first).items() if entry["device"] == "xla"}
    assert saved["models/0/2.weight"] == "data=2,model=2 {devices=[2,2]0,1,2,3}"
    assert all("devices=" in saved[name] for name in ("models/0/0.bias", "optimizers/0/state/models/0/0.bias/exp_avg"))
    # With nothing left to train, it saves what it has loaded.
    again = lab.run("libraries:CalmlyMarked", 3, start=resume_from(first.final), **keys)
    assert {name: tensors_of(again)[name]["sharding"] for name in saved} == saved


@pytest.mark.parametrize(
    ("saver", "loader"),
    [
        (meshed(hparams=ADAM), meshed(hparams=ADAM | {"hook": True}, data=1, model=3)),
        (meshed(hparams=ADAM), on(1, hparams=ADAM)),
        (on(2, "fsdp", ADAM), meshed(hparams=ADAM)),
    ],
    ids=["to three devices", "to plain torch", "from fsdp"],
)
def test_a_mesh_resumes_elsewhere(lab, saver, loader):
    trial = "libraries:CalmlyMarked"
    first = lab.run(trial, 5, **saver)
    loaded = lab.run(trial, 5, start=resume_from(first.final), **loader)
    assert_same_bits(loaded.final, first.final)
    if loader["runtime"]["backend"]:
        shardings = {tensors_of(loaded)[name]["sharding"] for name in WEIGHT_AND_MOMENT}
        assert len(shardings) == 1
        assert "devices=" in shardings.pop()
    straight = lab.run(trial, **on(1, hparams=ADAM))
    assert_close(lab.run(trial, start=resume_from(first.final), **loader), straight, tolerance=1e-4)
    assert load_trial(first.final).model[0].weight.equal(whole_tensors(first.final)["models/0/0.weight"])


def test_a_mesh_that_does_not_fit_gets_its_fix(lab):
    two_devices = {"environment": {"environment_variables": ["CPU_NUM_DEVICES=2"]}}
    failed = lab.run("libraries:Marked", expect="ERROR", **meshed(), **two_devices)
    assert "takes 4 devices, and XLA has 2" in failed.trial["message"]
    failed = lab.run("libraries:Marked", expect="ERROR", **on(1, "xla_spmd"), **two_devices)
    assert "names the axis 'model', and runtime.mesh has data" in failed.trial["message"]


@pytest.mark.parametrize(
    ("short", "long"),
    [
        ("{devices=[2,2]<=[4]}", "{devices=[2,2]0,1,2,3}"),
        ("{devices=[2,1,2]<=[2,2]T(1,0) last_tile_dim_replicate}", "{devices=[2,1,2]0,2,1,3 last_tile_dim_replicate}"),
    ],
)
def test_xlas_short_notation_is_read(short, long):
    from harness.training.backends.support.xla_shards import device_grid

    assert device_grid(short).tolist() == device_grid(long).tolist()
