import contextlib
import os
import random
import time

import psutil
import pytest

from tests.support.lab import saved_state, wait_for

KILLS = 24
KEYS = {
    "trial": "stepping:WithState",
    "batches": 1200,
    "hparams": {"loader": {"num_workers": 1, "persistent_workers": True}},
    "scheduling_unit": 7,
    "min_validation_period": {"batches": 150},
    "min_checkpoint_period": {"batches": 20},
    "optimizations": {"aggregation_frequency": 3},
    "runtime": {"safety_checkpoint_seconds": 0.1},
    "max_restarts": 100,
}


def session_of(process):
    with contextlib.suppress(ProcessLookupError):
        return os.getsid(process.pid)


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.mark.slow
def test_random_kills_of_worker_and_scheduler_change_nothing(harness, lab):
    calm = lab.run(**KEYS)
    # Slowed, so that the kills fit in, and held short of the end until they have all landed.
    config = harness.config(data={"sleep": 0.01, "hold_at": 1000}, **KEYS)
    journal = harness.working_folder() / "journal.jsonl"
    run = harness.start("run", config, stdout=(harness.folder / "output").open("w"))
    chance = random.Random(2)

    def workers():
        # Loader workers have the same command line, but lead no session.
        return [p for p in harness.workers() if p.pid == session_of(p)]

    def schedulers():
        return harness.processes("harness.scheduler")

    def size():
        return journal.stat().st_size if journal.exists() else 0

    for victims in chance.choices([(workers,), (schedulers,), (workers, schedulers)], [3, 3, 2], k=KILLS):
        if chance.random() < 0.8:  # otherwise in mid-start
            before = size()
            wait_for(lambda before=before: size() > before)
        time.sleep(chance.uniform(0, 0.6))
        for find in victims:
            kill(wait_for(find))
    harness.release()
    assert run.wait() == 0, (harness.folder / "output").read_text()

    trial = harness.trial()
    assert trial["attempts"] > 10
    assert saved_state(trial["latest_checkpoint"]["path"]) == saved_state(calm.final)
    assert trial["metrics"] == calm.trial["metrics"]
    assert trial["best_checkpoint"]["batches"] == calm.trial["best_checkpoint"]["batches"]
    on_disk = {entry.name for entry in (harness.home / "experiments/1/trial-1/checkpoints").iterdir()}
    assert on_disk == {checkpoint["uuid"] for checkpoint in harness.json("checkpoint", "list")}
    assert harness.processes() == []
    assert (harness.home / "scheduler.log").read_text() == ""
