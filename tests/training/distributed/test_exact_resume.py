"""On the same ranks, a resume changes no bit. Most tests use three, since two cannot reorder a sum."""

import pytest
import torch

from harness import load_trial
from harness.checkpoint.format.rank_index import read_whole_manifest
from harness.training.distributed.pause_vote import steps_between_votes
from tests.support.lab import saved_state
from tests.support.layouts import (
    assert_close,
    each_backend,
    each_of_torchs_backends,
    on,
    on_backends,
    paired,
    slow,
    whole_tensors,
)

EVERYTHING = "ranks:Everything"


@pytest.mark.oldest_torch
@each_backend
def test_a_signal_to_one_rank_pauses_all_at_one_step_and_each_goes_on_with_its_own_state(lab, backend):
    _, paused = lab.check_exact(EVERYTHING, pause_at=[1, 6], data={"rank": 1}, **on(3, backend))
    assert paused.saved_at("pause") == [2, 7]
    state = saved_state(paused.final)
    for part in ("callbacks/tally", "buffers/0/1.running_mean tensor", "rng/cpu_rng_state tensor"):
        assert state[part] != state.get(f"{part} on rank 1", state.get(f"ranks/1/{part}"))


@slow
@on_backends("zero", "fsdp", "horovod")
def test_a_killed_rank_restarts_to_the_same_bits(lab, backend):
    keys = on(3, backend) | {"min_checkpoint_period": {"batches": 4}, "max_restarts": 1}
    killed = lab.run(EVERYTHING, data={"rank": 2, "saved_by": 6, "kill_at": [6]}, **keys)
    assert killed.trial["restarts"] == 1
    killed.assert_equals(lab.run(EVERYTHING, **keys))


@slow
@on_backends("zero", "fsdp", "horovod")
def test_cadence_changes_nothing(lab, backend):
    often = {"min_validation_period": {"batches": 1}, "checkpoint_policy": "all", "scheduling_unit": 1}
    keys = on(3, backend, safety_checkpoint_seconds=0.01) | {"optimizations": {"aggregation_frequency": 2}}
    assert lab.run(EVERYTHING, **keys, **often).learned() == lab.run(EVERYTHING, **keys).learned()


@slow
@pytest.mark.parametrize(
    ("trial", "backend", "hparams"),
    [
        *((EVERYTHING, backend, {}) for backend in ("zero", "fsdp", "horovod", "xla")),
        *(("ranks:Plateau", backend, {}) for backend in ("zero", "fsdp")),
        ("ranks:Experts", "ddp", {}),
        ("ranks:OwnShards", "ddp", {"bf16": True}),
    ],
)
def test_a_trial_that_ended_between_two_steps_continues_exactly(lab, trial, backend, hparams):
    keys = on(3, backend, hparams) | {
        "optimizations": {"aggregation_frequency": 4},
        "min_validation_period": {"batches": 4},
    }
    continued = lab.resume(lab.run(trial, 6, **keys), "searcher.max_length.batches=12")
    continued.assert_equals(lab.run(trial, 12, **keys))


@slow
@pytest.mark.parametrize("trial", ["OwnZero", "OwnShards", "Compiled"])
def test_what_the_trial_wraps_by_itself_resumes_on_any_ranks_and_loads(lab, reference, trial):
    three, _ = lab.check_exact(f"ranks:{trial}", pause_at=[4], **on(3))
    plain = reference("ranks:Calm", **on(1))
    assert_close(three, plain)
    moved = lab.run(f"ranks:{trial}", 4, **on(3))
    for batches, ranks in ((6, 1), (8, 1), (12, 2)):
        moved = lab.resume(moved, f"searcher.max_length.batches={batches}", f"resources.slots_per_trial={ranks}")
    assert_close(moved, plain)


@slow
@pytest.mark.parametrize(
    ("trial", "backend"),
    paired(
        {
            "Thaws": ("zero", "fsdp", "horovod"),
            "Adversarial": ("ddp", "fsdp", "horovod"),
            "OptimizerFirst": ("zero", "fsdp"),
            "Tied": ("zero", "fsdp"),
            "Heads": ("zero", "fsdp", "horovod"),
            "AveragesLate": ("ddp", "fsdp"),
        }
    ),
)
def test_frozen_tied_and_several_models_resume(lab, trial, backend):
    # DDP and Horovod regroup the gradients of these trials, which only three ranks would notice. FSDP never regroups.
    keys = on(2 if backend == "fsdp" else 3, backend)
    pauses = [] if trial == "OptimizerFirst" else [1, 4]
    longer = lab.resume(lab.run(f"ranks:{trial}", data={"pause_at": pauses}, **keys), "searcher.max_length.batches=14")
    assert (longer.trial["attempts"], "not exact" in longer.log) == (len(pauses) + 2, False)
    longer.assert_equals(lab.run(f"ranks:{trial}", 14, **keys))
    assert "models/0/4.weight" not in manifest_of(longer)["tensors"] or trial != "Tied"


def manifest_of(result):
    return read_whole_manifest(result.final).model_dump()


@each_backend
def test_every_rank_writes_its_share_and_nothing_is_written_twice(lab, backend):
    one, three = (lab.run(EVERYTHING, 2, **on(n, backend, {"width": 600})) for n in (1, 3))
    sizes = [(three.final / f"rank-{rank}.safetensors").stat().st_size for rank in range(3)]
    assert sum(sizes) < 1.05 * (one.final / "rank-0.safetensors").stat().st_size
    # The one large matrix, its two moments and its average are four equal tensors.
    assert max(sizes) < {"zero": 0.8, "fsdp": 0.35}.get(backend, 0.55) * sum(sizes)
    weights = load_trial(three.final).model.state_dict()
    assert weights["3.weight"].equal(whole_tensors(three.final)["models/0/3.weight"])


@slow
@on_backends("ddp", "zero", "fsdp", "xla")
def test_checkpoint_hooks_may_use_collectives_and_the_folder_is_rank_0s(lab, backend):
    _, paused = lab.check_exact("ranks:HooksIntoSaves", pause_at=[4], **on(2, backend))
    assert paused.journal("loaded", rank=1) == [[[0, 1], [5, 5]]]
    of_the_ranks = [f"rank-{rank}.{kind}" for rank in (0, 1) for kind in ("json", "safetensors")]
    assert paused.journal("written")[0] == ["code.zip", "manifest.json", *of_the_ranks]
    assert paused.journal("written", rank=1) == []
    assert paused.journal("uploaded", rank=1) == paused.journal("uploaded")


@pytest.mark.oldest_torch
@pytest.mark.parametrize("backend", ["zero", pytest.param("fsdp", marks=slow)])
def test_one_rank_can_do_all_the_writing_and_reading(lab, backend):
    keys = on(3, backend, {"width": 2000 if backend == "fsdp" else 31}) | {"min_checkpoint_period": {"batches": 2}}
    storage = {"type": "shared_fs", "host_path": str(lab.folder / "far-away"), "save_on_rank": 1}
    relayed = lab.run("ranks:WatchesStorage", 6, data={"pause_at": [2]}, checkpoint_storage=storage, **keys)
    assert [any(relayed.journal("opened", rank)) for rank in range(3)] == [False, True, False]
    relayed.assert_equals(lab.run("ranks:WatchesStorage", 6, **keys))


@slow
@pytest.mark.parametrize(
    ("damage", "save_on_rank", "backend"),
    [("flip", None, "fsdp"), ("remove", None, "ddp"), ("flip", 1, "zero"), ("remove", 1, "zero")],
)
def test_damage_to_one_ranks_file_sends_all_to_the_earlier_checkpoint(lab, damage, save_on_rank, backend):
    storage = {"save_trial_latest": 2, "save_on_rank": save_on_rank}
    keys = on(3, backend) | {"min_checkpoint_period": {"batches": 4}, "checkpoint_storage": storage}
    first = lab.run(EVERYTHING, 8, **keys)
    file = first.final / "rank-2.safetensors"
    raw = file.read_bytes()
    file.write_bytes(raw[:-9] + bytes([raw[-9] ^ 1]) + raw[-8:]) if damage == "flip" else file.unlink()
    continued = lab.resume(first, "searcher.max_length.batches=12")
    assert continued.log.count(f"Falling back to an earlier checkpoint, because {file}") == 1
    continued.assert_equals(lab.run(EVERYTHING, **keys))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_of_torchs_backends
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_on_gpus(lab, backend, precision):
    _, paused = lab.check_exact(EVERYTHING, pause_at=[4], **on(2, backend, precision=precision))
    assert manifest_of(paused)["runtime"]["device"] == "cuda"


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_sparse_gradients_and_parameters_on_the_host_match_one_gpus(lab):
    assert_close(lab.run("devices:SparseAndLoose", **on(2)), lab.run("devices:SparseAndLoose", **on(1)))


def test_a_pause_between_two_votes_is_taken_at_the_next(lab):
    _, paused = lab.check_exact("ranks:Calm", 140, pause_at=[100], scheduling_unit=1000, **on(2))
    assert 101 <= paused.saved_at("pause")[0] <= 100 + 8


@pytest.mark.parametrize(
    ("seconds_per_step", "steps_so_far", "steps"),
    [(0.001, 31, 1), (0.001, 80, 5), (0, 10**6, 16), (0.1, 999, 5), (3, 999, 1)],
)
def test_ranks_vote_about_twice_a_second(seconds_per_step, steps_so_far, steps):
    assert steps_between_votes(seconds_per_step, steps_so_far) == steps
