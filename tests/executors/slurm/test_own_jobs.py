"""`harness run` in a script that the user gives to sbatch."""

import pytest

from tests.executors.slurm.steps import (
    CRAWLS,
    SCRIPT,
    assert_ends_like,
    attempt,
    preempt,
    undisturbed,
    wait_until_training,
)
from tests.support.command import HARNESS
from tests.support.lab import wait_for
from tests.support.layouts import on

pytestmark = pytest.mark.slurm


def submit(harness, slurm, text, *options):
    (script := harness.folder / "job.sh").write_text(f"#!/bin/sh\n{text}\n")
    ours = "--parsable", "--open-mode=append", "--output=slurm-%j.out"
    return slurm("sbatch", *ours, *options, script, env=harness.environment, cwd=harness.folder)


def printed_by(harness, slurm, job):
    """Once it has ended."""
    wait_for(lambda: slurm.jobs()[job] in ("COMPLETED", "FAILED"))
    return (harness.folder / f"slurm-{job}.out").read_text()


def test_a_users_own_job_goes_on_after_a_requeue(harness, slurm, lab):
    config = harness.config(batches=160, data=CRAWLS, **on(2))
    submit(harness, slurm, f"{HARNESS} run {config} --fresh && touch done", "--nodes=2")
    wait_until_training(harness, 1)
    with (harness.code / "noisy.py").open("a") as source:
        source.write("\nraise SystemExit('edited')")
    preempt(slurm)
    wait_until_training(harness, 2)
    slurm("scontrol", "requeue", 1)
    wait_until_training(harness, 3)
    assert not (harness.folder / "done").exists()
    harness.release()
    printed = printed_by(harness, slurm, "1")
    assert (harness.folder / "done").exists()
    assert "runs on n1, n2" in printed
    assert (len(harness.json("experiment", "list")), len(slurm.jobs()), harness.trial()["restarts"]) == (1, 2, 0)
    assert_ends_like(harness, undisturbed(lab, 160))


def test_only_its_own_element_of_an_array_is_requeued(harness, slurm):
    config = harness.config(SCRIPT, data={"hold_at": 5})
    text = f"if [ $SLURM_ARRAY_TASK_ID = 0 ]; then echo ran >> other; exit; fi\nexec {HARNESS} run {config}"
    submit(harness, slurm, text, "--array=0-1")
    harness.wait_until_held()
    slurm("scancel", "--batch", "--signal=USR1", "1_1")
    wait_for(attempt(harness, 1).joinpath("stop").exists)
    harness.release()
    wait_for(lambda: harness.trial()["state"] == "COMPLETED" and not slurm.jobs("pending,running"))
    assert ((harness.folder / "other").read_text(), harness.trial()["attempts"]) == ("ran\n", 2)


def test_a_limit_that_lets_nothing_be_saved_does_not_loop(harness, slurm):
    config = harness.config(SCRIPT, data={"hold_at": 5, "never_saves": True}, slurm={"seconds_to_save": 54})
    job = submit(harness, slurm, f"exec {HARNESS} run {config}", "--time=1")
    # On a busy machine, the six seconds are over before the attempt has begun.
    wait_for(lambda: attempt(harness, 1).joinpath("stop").exists() or slurm.jobs()[job] in ("COMPLETED", "FAILED"))
    harness.release()
    assert "is not requeued. The time limit came before" in printed_by(harness, slurm, job)
    assert "runtime.executor=slurm" in harness("experiment", "activate", 1, expect=2)
    harness("experiment", "continue", 1, "--config", "runtime.executor=local")
    harness("experiment", "wait", 1)


@pytest.mark.parametrize("slurm", [{"gpus": 2}], indirect=True)
def test_its_gpus_are_its_slots(harness, slurm):
    del harness.environment["CUDA_VISIBLE_DEVICES"]
    searcher, hparams = {"name": "grid"}, {"a": {"type": "categorical", "vals": [1, 2, 3, 4]}}
    seen = harness.folder / "seen"
    note = (
        f"echo $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES >> {seen}; while [ $(wc -l < {seen}) != 4 ]; do sleep 0.1; done"
    )
    run = f"{HARNESS} run {harness.config(note, hparams=hparams, searcher=searcher)}"
    printed_by(harness, slurm, submit(harness, slurm, run, "--nodes=2", "--gpus=4"))
    assert sorted(seen.read_text().splitlines()) == ["n1 0", "n1 1", "n2 0", "n2 1"]
    assert "--gpus-per-node" in printed_by(harness, slurm, submit(harness, slurm, run, "--nodes=2", "--gpus=3"))
