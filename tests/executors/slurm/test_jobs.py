"""Trials as jobs on real Slurm."""

import json
import shlex
import sqlite3

import pytest

from tests.executors.slurm.steps import (
    CRAWLS,
    LAUNCHER,
    SCRIPT,
    assert_ends_like,
    attempt,
    job_of,
    kill_the_scheduler,
    on_slurm,
    preempt,
    restart_node,
    undisturbed,
    wait_until_training,
)
from tests.scheduler.test_outages import stored_in, unmounted
from tests.support.lab import LEARNED, saved_state, wait_for
from tests.support.layouts import on
from tests.support.paths import ROOT

pytestmark = pytest.mark.slurm


def test_two_nodes_survive_a_time_limit_a_preemption_and_dead_nodes_without_a_scheduler(harness, slurm, lab):
    keys = on_slurm(2, runtime={"safety_checkpoint_seconds": 1}, time_limit=1, seconds_to_save=15)
    harness("experiment", "create", harness.config(batches=240, data=CRAWLS, max_restarts=1, **keys))
    wait_until_training(harness, 1)
    kill_the_scheduler(harness)
    (job,) = slurm.jobs()
    wait_for(lambda: slurm.jobs()[job] == "PENDING")
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=30")
    wait_until_training(harness, 2)
    preempt(slurm)
    wait_until_training(harness, 3)
    slurm.kill("n1")  # the job's own process and rank 0 live on, and go on saving
    wait_for(lambda: "down" in slurm("sinfo", "-h", "-o", "%t"))
    restart_node(slurm, "n1")
    wait_until_training(harness, 4)
    assert len(list(attempt(harness, 1).parent.glob("checkpoints/*"))) < 8
    assert not harness.processes("harness.scheduler")
    harness.release()
    wait_for(lambda: slurm.jobs()[job] == "COMPLETED")

    assert [each["state"] for each in harness.json("experiment", "list")] == ["COMPLETED"]
    trial = harness.trial()
    assert (trial["attempts"], trial["slurm_job"]) == (4, int(job))
    assert "using restart" not in "".join((attempt(harness, number) / "log.txt").read_text() for number in (1, 2))
    assert "[rank 0] batch 240/240" in harness("trial", "logs", 1)
    assert_ends_like(harness, undisturbed(lab, 240))
    assert len(list(attempt(harness, 1).parent.glob("checkpoints/*"))) == 1
    wait_for(lambda: not harness.processes(), 10)


def test_a_task_that_outlives_its_node_is_fenced_off(harness, slurm, lab):
    keys = on_slurm(runtime={"safety_checkpoint_seconds": 0.5})
    harness("experiment", "create", harness.config(batches=100, data=CRAWLS, max_restarts=1, **keys))
    wait_until_training(harness, 1)
    old = harness.processes("harness.executors.slurm.task")
    slurm.kill(slurm("squeue", "-h", "-o", "%N"))
    wait_until_training(harness, 2)
    assert not any(process.is_running() and process.status() != "zombie" for process in old)
    late = {"event": "checkpoint", "uuid": "late", "batches": 399, "size": 1, "reason": "safety"}
    with (attempt(harness, 1) / "events.jsonl").open("a") as events:
        events.write(json.dumps(late) + "\n")
    harness.release()
    harness("experiment", "wait", 1)
    assert harness.trial()["restarts"] == 1
    assert "late" not in [each["uuid"] for each in harness.json("checkpoint", "list", "--all")]
    assert_ends_like(harness, lab.run(batches=100, **on(1)))


@pytest.mark.parametrize("backend", ["zero", "fsdp", "horovod"])
def test_each_backend_spans_nodes(harness, slurm, lab, backend):
    harness("run", harness.config(**on_slurm(2, backend)))
    assert "runs on n1, n2" in harness("trial", "logs", 1)
    assert_ends_like(harness, undisturbed(lab, 12, backend))


def test_launched_scripts_span_nodes(harness, slurm, lab):
    show = "import determined as d; i = d.get_cluster_info(); print('node', i.container_rank, i.container_slot_counts)"
    entrypoint = f"python3 -c {shlex.quote(show)} && {LAUNCHER} python3 det_script.py"
    harness("run", harness.config(entrypoint, **on_slurm(2)))
    assert "node 1 [1, 1]" in harness("trial", "logs", 1)
    final = harness.trial()["latest_checkpoint"]["path"]
    assert saved_state(final, LEARNED) == lab.run("det_script:Net", **on(2)).learned()
    harness("run", harness.config(f"{LAUNCHER} {SCRIPT}", file="core.yaml", **on_slurm(2)))
    assert harness.trial(2)["metrics"]["training"][-1]["metrics"] == {"x": 32}


def test_an_asha_search_completes(harness, slurm):
    searcher = {"name": "async_halving", "num_rungs": 2, "divisor": 2, "max_trials": 4, "max_concurrent_trials": 2}
    harness("run", harness.config(batches=8, searcher=searcher, **on_slurm()))
    trials = harness.json("experiment", "list-trials", 1)
    assert {trial["state"] for trial in trials} == {"COMPLETED"}
    assert {trial["batches"] for trial in trials} == {4, 8}
    assert len(slurm.jobs()) >= 4
    wait_for(lambda: not slurm.jobs("pending,running"), 10)


def test_scancel_pause_and_kill(harness, slurm, lab):
    harness("experiment", "create", harness.config(batches=100, data=CRAWLS, **on_slurm()))
    wait_until_training(harness, 1)
    slurm("scancel", job := job_of(harness))
    assert "PAUSED" in harness("experiment", "wait", 1, expect=1)
    assert f"job {job} was cancelled" in harness("trial", "logs", 1)
    assert (slurm.jobs(), harness.trial()["latest_checkpoint"]["reason"]) == ({job: "CANCELLED"}, "pause")

    slurm("scontrol", "update", "PartitionName=low", "State=DOWN")
    for stop in (lambda: harness("experiment", "pause", 1), lambda: slurm("scancel", job_of(harness))):
        harness("experiment", "activate", 1)
        wait_for(lambda: slurm.jobs("pending"))
        job = job_of(harness)
        assert (harness.trial()["state"], slurm.jobs()[job]) == ("QUEUED", "PENDING")
        stop()
        assert "PAUSED" in harness("experiment", "wait", 1, expect=1)
        wait_for(lambda: not slurm.jobs("pending"), 10)

    slurm("scontrol", "update", "PartitionName=low", "State=UP")
    harness("experiment", "activate", 1)
    wait_until_training(harness, 4)
    assert f"job {job_of(harness)}" in harness("queue")
    slurm("scontrol", "requeue", job_of(harness))
    wait_until_training(harness, 5)
    assert "PAUSED" in harness("experiment", "pause", 1)
    harness("experiment", "activate", 1)
    wait_until_training(harness, 6)
    assert "CANCELED" in harness("experiment", "kill", 1)
    wait_for(lambda: not harness.processes() and not slurm.jobs("pending,running"), 20)
    harness.release()
    harness("experiment", "continue", 1, "--config", "runtime.executor=local")
    harness("experiment", "wait", 1)
    assert_ends_like(harness, lab.run(batches=100, **on(1)))


def test_a_controller_that_is_down_is_waited_for(harness, slurm):
    harness("experiment", "create", harness.config(SCRIPT, data={"hold_at": 5}, **on_slurm()))
    harness.wait_until_held()
    slurm.kill("controller")
    harness("experiment", "create", harness.config(SCRIPT, data={"die_at": [6]}, max_restarts=1, **on_slurm()))
    wait_for(lambda: "does not answer" in harness("trial", "logs", 1) and "Trying again" in harness("trial", "logs", 2))
    slurm.start("controller")
    harness.release()
    for number in (1, 2):
        harness("experiment", "wait", number)
    trials = [harness.trial(number) for number in (1, 2)]
    assert [(trial["attempts"], trial["restarts"]) for trial in trials] == [(1, 0), (2, 1)]
    assert trials[0]["metrics"] == trials[1]["metrics"]
    assert len(slurm.jobs()) == 2


def test_text_stays_text_and_mistakes_are_refused(harness, slurm):
    text = "it's $(touch pwned); `touch pwned`\n#SBATCH --nodes=9"
    keys = on_slurm(sbatch_args=[f"--comment={text}", "--cpus-per-task 2"], time_limit="1:00:00")
    keys["resources"]["resource_pool"] = "high"
    variables = {"environment_variables": [f"SAID={text}"]}
    show = ["python", "-c", "import os; print(repr(os.environ['SAID']))"]
    assert repr(text) in harness("run", harness.config(show, name=text, environment=variables, **keys))
    assert slurm("squeue", "-h", "-t", "all", "-o", "%P %l %C %k") == f"high 1:00:00 2 {text}"
    assert not list(harness.folder.parent.rglob("pwned"))
    for override, words in (
        ("resources.resource_pool=absent", "partition"),
        ("slurm.sbatch_args=[--nonsense]", "nonsense"),
    ):
        assert words in harness("run", harness.code / "const.yaml", "--config", override, expect=2)
    assert "Model definition test succeeded" in harness("e", "create", harness.config(SCRIPT, **keys), "--test")
    assert len(harness.json("experiment", "list")) == 1
    with sqlite3.connect(harness.home / "harness.db") as database:
        assert database.execute("PRAGMA journal_mode").fetchone() == ("delete",)


@pytest.mark.parametrize(
    ("hidden", "words"), [("storage", "n2 does not see the storage"), ("command-home", "cannot see the home")]
)
def test_a_node_that_does_not_see_a_folder_says_so_before_training(harness, slurm, hidden, words):
    (folder := harness.folder / hidden).mkdir()
    slurm.kill("n2")
    slurm.start("n2", "unshare", "--mount", "sh", "-c", f'mount -t tmpfs none {folder} && exec "$@"', "sh")
    storage = {"type": "shared_fs", "host_path": str(harness.folder / "storage")}
    config = harness.config(f"{LAUNCHER} {SCRIPT}", checkpoint_storage=storage, max_restarts=3, **on_slurm(2))
    assert words in harness("run", config, expect=1)
    assert (harness.trial()["attempts"], harness.trial()["batches"]) == (1, 0)


def test_a_task_that_is_killed_spends_a_restart(harness, slurm):
    die = "if [ $SLURM_PROCID = 1 ]; then kill -9 $SLURM_TASK_PID; fi; sleep 1000"
    assert "task is gone" in harness("run", harness.config(die, max_restarts=0, **on_slurm(2)), expect=1)
    assert (harness.trial()["attempts"], harness.trial()["state"]) == (1, "ERROR")


def test_a_job_that_may_not_be_requeued_is_replaced(harness, slurm):
    keys = on_slurm(sbatch_args=["--no-requeue"])
    harness("experiment", "create", harness.config(SCRIPT, data={"hold_at": 5}, **keys))
    harness.wait_until_held()
    slurm("scancel", "--signal=USR1", job_of(harness))
    wait_for(attempt(harness, 1).joinpath("signalled").exists)
    harness.release()
    harness("experiment", "wait", 1)
    assert (len(slurm.jobs()), harness.trial()["attempts"], harness.trial()["restarts"]) == (2, 2, 0)


def test_a_job_replays_skips_and_counts_its_failures_without_a_scheduler(harness, slurm):
    keys = {"min_checkpoint_period": {"batches": 4}, **on_slurm(runtime={"max_skipped_steps": 1})}
    keys["hparams"] |= {"nan_at": [9]}
    plan = {"gate_at": 1, "kill_at": [5], "raise_at": 11}
    harness("experiment", "create", harness.config("unattended:AllAtOnce", data=plan, max_restarts=2, **keys))
    harness.wait_until_held()
    kill_the_scheduler(harness)
    harness.release()
    (job,) = slurm.jobs()
    wait_for(lambda: slurm.jobs()[job] == "COMPLETED")
    harness("experiment", "wait", 1, expect=1)
    trial = harness.trial()
    assert (trial["attempts"], trial["restarts"], trial["skipped_batches"], trial["batches"]) == (5, 2, [9], 10)
    assert "the same exception at the same batch" in harness("trial", "logs", 1)


def test_a_job_gives_its_nodes_back_in_a_long_outage(harness, slurm):
    storage = stored_in(harness.folder / "storage", retry_seconds=0)
    harness("experiment", "create", harness.config("unattended:Gated", data={"gate_at": 2}, **storage, **on_slurm()))
    harness.wait_until_held()
    with unmounted(harness.folder / "storage"):
        harness.release()
        wait_for(lambda: set(slurm.jobs().values()) == {"COMPLETED"} and "is not there" in harness("queue"))
    harness("experiment", "wait", 1)
    assert (harness.trial()["attempts"], harness.trial()["restarts"], len(slurm.jobs())) == (2, 0, 2)


def test_a_plain_loop_survives_a_preemption(harness, slurm):
    script = (ROOT / "examples/plain_loop/train.py").read_text()
    waits = (
        "        while len(list(Path('..').glob('attempt-*'))) == 1 and best_accuracy and not Path(STOP).exists():\n"
    )
    slowed = script.replace(
        "        optimizer.zero_grad()\n", f"{waits}            time.sleep(0.1)\n        optimizer.zero_grad()\n"
    )
    head = "import os, time\nfrom pathlib import Path\nSTOP = os.environ['HARNESS_ATTEMPT'] + '/stop'\n"
    (harness.code / "train.py").write_text(head + slowed)
    searcher = {"metric": "val_loss", "max_length": None}
    harness("experiment", "create", harness.config("python train.py --epochs 3", searcher=searcher, **on_slurm()))
    wait_for(lambda: list(attempt(harness, 1).parent.glob("checkpoints/*/manifest.json")))
    preempt(slurm)
    harness("experiment", "wait", 1)
    (harness.code / "train.py").write_text(script)
    harness("run", harness.config("python train.py --epochs 3", searcher=searcher, file="calm.yaml"))
    preempted, calm = harness.trial(1), harness.trial(2)
    assert (preempted["attempts"], preempted["restarts"], preempted["exact"]) == (2, 0, True)
    assert preempted["metrics"] == calm["metrics"]
    assert saved_state(preempted["latest_checkpoint"]["path"], LEARNED) == saved_state(
        calm["latest_checkpoint"]["path"], LEARNED
    )
