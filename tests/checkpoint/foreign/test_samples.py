import json

import pytest

from tests.support.foreign_samples import NAMES, assert_restored, contents, hparams_for, sample
from tests.support.lab import resume_from


@pytest.mark.oldest_torch
@pytest.mark.parametrize("name", NAMES)
def test_it_resumes_with_all_its_state_and_trains_on(lab, name):
    before = contents(sample(name))
    result = lab.run("samples:Sample", 18, hparams_for(name), start=resume_from(sample(name)))
    assert_restored(name, *result.journal("start"), result.journal("batch"))
    assert contents(sample(name)) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "accelerate-fsdp2-sharded2",
        "xla-spmd-complete",
        "det-0.38.1-callback",
        "lightning",
        "ignite-zero-rank1",
        "hivemind",
    ],
)
def test_it_resumes_through_the_command(harness, name):
    """One sample for each reader shows that it works in the product's own processes, which import less in advance."""
    harness("run", harness.config("samples:Sample", 18, hparams_for(name)), "--resume-from", sample(name))
    (_, start), *batches = map(json.loads, (harness.working_folder() / "journal.jsonl").read_text().splitlines())
    assert_restored(name, start, [batch[1:] for batch in batches])


@pytest.mark.parametrize(
    ("name", "hparams", "said"),
    [
        ("det-0.12.3", {}, "12 (inferred from the optimizer's step count and the scheduler's last_epoch and BatchNorm"),
        ("det-0.17.15", {}, "12 (workload_sequencer.pkl: latest_batch)"),
        ("det-0.12.3", {"scaler": True, "counter": True}, "starting afresh: scaler, callbacks/counter, rng."),
        (
            "det-0.13.8-apex-gpu",
            {"mode": None},
            "unused: lr_schedulers/0, callbacks/counter, scaler, rng/gpu_rng_state.",
        ),
        ("det-0.38.1-two-models", {}, "unused: models/1, optimizers/1, lr_schedulers/1."),
        ("det-0.38.1-ddp2", {"models": ["a", "b"]}, "starting afresh: models/1, optimizers/1, lr_schedulers/1."),
        ("det-0.38.1-ddp2", {}, "as from module.0.weight to 0.weight"),
        ("hivemind-style", {}, "saved without a scheduler, so the schedule starts at lr 0.01"),
        ("accelerate-fsdp2-sharded2", {}, "The saved random generators of rank 1 are not used"),
        (
            "xla-spmd-partial-optimizer",
            {"heads": True},
            "no saved state for models/0/head_b.weight, models/0/head_b.bias",
        ),
    ],
)
def test_the_report_says_what_happened(lab, name, hparams, said):
    assert said in lab.run("samples:Sample", 13, hparams, start=resume_from(sample(name))).log
