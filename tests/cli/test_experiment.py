import subprocess
from pathlib import Path

import pytest

from tests.support.lab import wait_for

ENDLESS = {"batches": 100_000, "data": {"hold_at": 3}}
ENVIRONMENT_PROBE = """
import os, subprocess
from contract import OneWeight

print("sees", os.environ["FROM_SHELL"], os.environ["FROM_CONFIG"], hash("word"))
subprocess.Popen(["sleep", "600"])
"""


def states(harness):
    return [experiment["state"] for experiment in harness.json("experiment", "list")]


@pytest.mark.slow
def test_the_life_of_a_background_experiment(harness):
    storage = {"type": "shared_fs", "host_path": str(harness.folder / "storage"), "storage_path": "inner"}
    config = harness.config(batches=400, data={"hold_at": 3}, name="first", checkpoint_storage=storage)
    created = harness.start("experiment", "create", config, stderr=subprocess.PIPE).communicate()
    assert created == ("Created experiment 1\n", "To watch it in a browser: harness ui\n")
    harness.wait_until_held()
    assert states(harness) == ["RUNNING"]
    assert "Stop it first" in harness("experiment", "delete", 1, "--yes", expect=2)
    assert "it is queued or running" in harness("experiment", "continue", 1, expect=2)

    assert harness("experiment", "pause", 1) == "Experiment 1 is PAUSED\n"
    assert harness.processes() == []
    assert harness("experiment", "wait", 1, expect=1).startswith("Experiment 1 is PAUSED\nCheckpoint at")
    harness.release()
    harness("experiment", "activate", 1)
    assert "harness: Resuming at batch" in harness("experiment", "logs", 1, "--follow")
    assert harness.json("experiment", "wait", 1)["progress"] == 1

    assert "it is COMPLETED" in harness("experiment", "pause", 1, expect=2)
    assert "needs more than 400" in harness("experiment", "continue", 1, expect=2)
    assert "Did you mean" in harness("experiment", "continue", 1, "--config", "max_restart=1", expect=2)
    harness("experiment", "continue", 1, "--config", "searcher.max_length.epochs=90")
    harness("experiment", "wait", 1)
    assert harness.processes() == []
    (trial,) = harness.json("experiment", "describe", 1)["trials"]
    assert (trial["batches"], trial["attempts"], trial["restarts"]) == (450, 3, 0)
    assert {line["attempt"] for line in harness.json("trial", "logs", 1)} >= {2, 3}
    assert "batch 450/450  validation" in harness("trial", "logs", 1)
    assert "already run" in harness("run", config, "--config", "searcher.max_length.epochs=90")
    checkpoint = harness.json("checkpoint", "list", 1)[-1]
    assert Path(checkpoint["path"]).is_relative_to(harness.folder / "storage/inner")
    for command in (["experiment", "describe", 1, "--metrics"], ["trial", "describe", 1], ["checkpoint", "list"]):
        assert checkpoint["path"] in harness(*command)
    assert "first" in harness("experiment", "list")

    assert "Add --yes" in harness("experiment", "delete", 1, expect=2)
    harness("experiment", "delete", 1, "--yes")
    assert states(harness) == []
    assert [*(harness.folder / "storage/inner").iterdir(), *(harness.home / "experiments").iterdir()] == []


@pytest.mark.slow
def test_experiments_queue_for_slots_and_cancel_saves_while_kill_does_not(harness):
    harness.environment["HARNESS_SLOTS"] = "1"
    config = harness.config(**ENDLESS)
    creating = [harness.start("experiment", "create", config, stderr=subprocess.PIPE) for _ in range(3)]
    assert sorted(process.communicate()[0] for process in creating) == [f"Created experiment {n}\n" for n in (1, 2, 3)]
    harness.wait_until_held(1)
    assert states(harness) == ["RUNNING", "QUEUED", "QUEUED"]
    assert len(harness.processes("harness.scheduler")) == 1
    harness("experiment", "cancel", 3)
    harness("experiment", "cancel", 1)
    harness.wait_until_held(2)
    harness("experiment", "kill", 2)
    assert states(harness) == ["CANCELED"] * 3
    assert [checkpoint["experiment_id"] for checkpoint in harness.json("checkpoint", "list")] == [1]
    assert harness.processes() == []


def test_a_worker_outlives_its_scheduler_and_the_next_one_adopts_it(harness):
    harness("experiment", "create", harness.config(**ENDLESS))
    harness.wait_until_held()
    (worker,) = harness.workers()
    (scheduler,) = harness.processes("harness.scheduler")
    scheduler.kill()
    wait_for(lambda: not harness.processes("harness.scheduler"))
    assert states(harness) == ["RUNNING"]
    assert harness.workers() == [worker]
    harness("experiment", "kill", 1)
    assert harness.processes() == []


@pytest.mark.slow
def test_the_environment_reaches_the_trial_and_its_children_are_ended(harness):
    (harness.code / "probe.py").write_text(ENVIRONMENT_PROBE)
    variables = {"environment_variables": {"cpu": ["FROM_CONFIG=a=b"], "cuda": ["FROM_CONFIG=gpu"]}}
    config = harness.config("probe:OneWeight", 2, {"losses": ["nan"] * 3}, environment=variables)
    harness.environment["FROM_SHELL"] = "shell"
    harness("experiment", "create", config)
    del harness.environment["FROM_SHELL"]
    harness("experiment", "wait", 1)
    assert harness.trial()["best_validation"]["value"] == "NaN"
    harness.environment |= {"OMP_NUM_THREADS": "2", "FROM_SHELL": "later"}
    harness("experiment", "continue", 1, "--config", "searcher.max_length.batches=3")
    harness("experiment", "wait", 1)
    first, second = (line for line in harness("trial", "logs", 1).splitlines() if line.startswith("sees"))
    assert first.startswith("sees shell a=b ")
    assert second == first.replace("shell", "later")  # with the same hash
    assert harness.trial()["threads"] == 1
    assert harness.processes() == []
