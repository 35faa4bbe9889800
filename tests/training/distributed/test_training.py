"""Several ranks learn what one does."""

import pytest

from tests.support.layouts import BACKENDS, assert_close, on, on_backends, paired, slow

BACKENDS_BY_TRIAL = {
    "Clips": ("ddp", "fsdp", "xla"),
    "StepsByItself": ("zero", "fsdp", "horovod", "xla"),
    "Thaws": ("zero", "fsdp", "horovod", "xla"),
    "OptimizerFirst": ("zero", "fsdp", "xla"),
    "Adversarial": ("zero", "fsdp", "horovod"),
    "Tied": ("zero", "fsdp", "xla"),
    "Compiled": ("fsdp", "xla"),  # test_exact_resume.py compares it with one rank under DDP
    # The others need whole weights, which FSDP does not have.
    "Recomputes": ("ddp", "horovod"),
    "CallsLayers": ("ddp",),
    "SetsGradients": ("zero", "horovod", "xla"),
    "Experts": ("zero", "horovod", "xla"),
    "UsesAClosure": ("ddp", "zero"),
}
CASES = [
    *(("Calm", backend) for backend in BACKENDS),
    *(pytest.param(*case, marks=slow) for case in paired(BACKENDS_BY_TRIAL)),
]


@pytest.mark.oldest_torch
@pytest.mark.parametrize(("trial", "backend"), CASES)
def test_the_same_trial_learns_the_same_on_one_rank_and_on_three(lab, reference, trial, backend):
    one, three = reference(f"ranks:{trial}", **on(1)), lab.run(f"ranks:{trial}", **on(3, backend))
    assert_close(three, one)
    assert dict(three.history()) == pytest.approx(dict(one.history()), abs=1e-5)
    assert "The ranks differ" not in three.log


@slow
@pytest.mark.parametrize(
    ("trial", "backend"),
    paired(
        {
            "Calm": ("fsdp", "xla"),
            "Adversarial": ("ddp", "fsdp", "horovod"),
            "Heads": ("zero", "fsdp", "horovod", "xla"),
        }
    ),
)
def test_accumulated_gradients_match_one_ranks(lab, reference, trial, backend):
    keys = {"optimizations": {"aggregation_frequency": 3}}
    assert_close(lab.run(f"ranks:{trial}", **on(2, backend), **keys), reference(f"ranks:{trial}", **on(1), **keys))


@slow
@pytest.mark.parametrize(
    ("optimizer", "backend"),
    [
        *((["AdamW", {"foreach": True}], backend) for backend in ("zero", "fsdp", "horovod", "xla")),
        *((["Adam", {"fused": True}], backend) for backend in ("zero", "fsdp")),
        *((["RMSprop", {"centered": True}], backend) for backend in ("ddp", "fsdp")),
    ],
)
def test_other_optimizers_match_one_ranks_and_resume(lab, reference, optimizer, backend):
    hparams = {"optimizer": optimizer}
    two, _ = lab.check_exact("ranks:Clips", pause_at=[4], **on(2, backend, hparams))
    assert_close(two, reference("ranks:Clips", **on(1, hparams=hparams)), tolerance=1e-3)


@slow
@pytest.mark.parametrize("backend", ["ddp", "horovod"])
def test_sparse_gradients_match_one_ranks(lab, backend):
    hparams = {"optimizer": ["SGD", {}]}
    assert_close(lab.run("ranks:Sparse", **on(2, backend, hparams)), lab.run("ranks:Sparse", **on(1, hparams=hparams)))


@slow
@on_backends("zero", "fsdp")
@pytest.mark.parametrize(("compresses", "dtype"), [(False, "float"), (True, "c10::Half")])
def test_gradients_travel_only_for_a_step_and_as_fp16_if_compressed(lab, backend, compresses, dtype):
    optimizations = {"aggregation_frequency": 3, "gradient_compression": compresses}
    two = lab.run("ranks:CountsTraffic", 6, optimizations=optimizations, **on(2, backend))
    assert two.journal("sent") == [[], [], [dtype]] * 2
    assert_close(two, lab.run("ranks:Calm", 6, optimizations=optimizations, **on(1)), tolerance=2e-3)


@slow
@pytest.mark.parametrize(
    ("precision", "backend"), paired({"bf16": ("ddp", "fsdp", "xla"), "fp16": ("zero", "fsdp", "horovod", "xla")})
)
def test_mixed_precision_is_near_one_ranks_and_resumes(lab, reference, backend, precision):
    two, _ = lab.check_exact("ranks:Clips", pause_at=[4], **on(2, backend, precision=precision))
    assert_close(two, reference("ranks:Clips", **on(1, precision=precision)), tolerance=2e-2)
    assert two.learned() != reference("ranks:Clips", **on(2, backend)).learned()


@slow
@on_backends("zero", "fsdp", "horovod", "xla")
def test_an_overflow_on_one_rank_is_skipped_on_all(lab, backend):
    two = lab.run("ranks:Overflows", 5, **on(2, backend, precision="fp16"))
    one = lab.run("ranks:Overflows", 5, **on(1, precision="fp16"))
    assert two.learned()["scaler"]["_growth_tracker"] == one.learned()["scaler"]["_growth_tracker"] == 1
    assert "The ranks differ" not in two.log


@pytest.mark.oldest_torch
@pytest.mark.parametrize(
    ("ranks", "batch", "backend"),
    [
        *((3, 4, backend) for backend in ("ddp", "fsdp", "horovod")),
        *(pytest.param(2, 1, backend, marks=slow) for backend in ("zero", "fsdp", "xla")),
        pytest.param(3, 1, "fsdp", marks=slow),
    ],
)
def test_validation_reads_each_of_seven_records_once(lab, backend, ranks, batch):
    keys = {"batches": 2, "perform_initial_validation": True}
    results = [lab.run("ranks:Measures", **on(n, backend, {"validation_batch": batch}), **keys) for n in (1, ranks)]
    one, many = (result.trial["metrics"]["validation"][0]["metrics"] for result in results)
    assert many == one
    assert (many["records"], [index for indices in many["seen"] for index in indices]) == (7, list(range(7)))


@slow
@pytest.mark.parametrize(("backend", "hparams"), [("ddp", {"saliency": True}), ("fsdp", {})])
def test_a_validation_may_shuffle_draw_differentiate_and_call_a_copy(lab, backend, hparams):
    result = lab.run("ranks:Probes", 2, **on(2, backend, hparams, hang_timeout_seconds=20))
    indices, draws = zip(*result.journal("validated"), *result.journal("validated", rank=1), strict=True)
    assert (sorted(indices), len(set(draws))) == (list(range(7)), 7)


@slow
@on_backends("ddp", "fsdp", "xla")
def test_rank_0_alone_evaluates_a_full_dataset(lab, backend):
    one, two = (lab.run("ranks:EvaluatesWhole", **on(n, backend)) for n in (1, 2))
    assert dict(two.history(group="validation")) == pytest.approx(dict(one.history(group="validation")), abs=1e-5)
    assert (len(two.journal("evaluated")), two.journal("evaluated", rank=1)) == (1, [])


@pytest.mark.parametrize(("averages", "expected"), [(True, 1), (False, 0)])
def test_training_metrics_are_averaged_over_ranks_unless_that_is_off(lab, averages, expected):
    result = lab.run("ranks:Measures", 4, optimizations={"average_training_metrics": averages}, **on(3))
    assert result.history("rank") == [(4, expected)]


@pytest.mark.oldest_torch
@pytest.mark.parametrize("backend", ["ddp", "horovod", "xla"])
def test_ranks_know_their_place_talk_on_loopback_and_tag_their_lines(lab, monkeypatch, backend):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth0")
    result = lab.run("ranks:Talks", 1, **on(2, backend, {"global_batch_size": 5}))
    for rank, gathered in enumerate([[0, 1], None]):
        assert result.journal("place", rank) == [[rank, 2, rank, 2, 0, 1]]
        assert result.journal("heard", rank) == [[gathered, [False, True], "from 0"]]
        assert result.journal("listens", rank) == [["127.0.0.1"]]
        assert f"[rank {rank}] first half, second half of {rank}" in result.log.splitlines()
    assert result.log.count("2 ranks do not divide global_batch_size 5, so it is 4") == 1


def test_ranks_that_drift_apart_are_told(lab):
    assert "The ranks differ in models/0/0.weight" in lab.run("ranks:Drifts", **on(2)).log


@slow
def test_fsdp_finds_its_own_blocks_and_refuses_one_that_is_not_there(lab):
    keys = on(2, "fsdp", {"width": 400}, fsdp_blocks=None)
    assert "FSDP gathers the weights of Sequential in 2 parts" in lab.run("ranks:Everything", 1, **keys).log
    assert "in 3 parts" in lab.run("ranks:Calm", 1, **on(2, "fsdp", fsdp_blocks=["0", "2"])).log
    failed = lab.run("ranks:Calm", expect="ERROR", **on(2, "fsdp", fsdp_blocks=["Lineer"]))
    assert "has 'Lineer'" in failed.trial["message"]
    assert "Choose from: Linear" in failed.trial["message"]


@slow
def test_a_call_that_fsdp_cannot_see_gets_its_fix(lab):
    failed = lab.run("ranks:CallsLayers", expect="ERROR", **on(2, "fsdp", fsdp_blocks=None))
    assert "register_fsdp_forward_method" in failed.trial["message"]
