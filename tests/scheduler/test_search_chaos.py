import random
import time

import pytest

from tests.scheduler.test_chaos import kill, session_of
from tests.scheduler.test_searches import SCORED, choices, searcher
from tests.support.lab import saved_state, wait_for

pytestmark = pytest.mark.slow
KEYS = {
    "scheduling_unit": 7,
    "min_validation_period": {"batches": 50},
    "min_checkpoint_period": {"batches": 20},
    "optimizations": {"aggregation_frequency": 3},
    "max_restarts": 100,
}


def workers(harness):
    return [process for process in harness.workers() if process.pid == session_of(process)]


def wait_for_training(harness):
    def journal_bytes():
        return sum(journal.stat().st_size for journal in harness.experiment_folder().glob("trial-*/work/journal.jsonl"))

    before = journal_bytes()
    wait_for(lambda: journal_bytes() > before)


def test_a_grid_ends_on_the_same_bits_whatever_befalls_it(harness, lab):
    grid = {"batches": 400, "hparams": choices(4, 2, 3, 1), **searcher("grid"), **KEYS}
    calm = lab.search(SCORED, **grid)
    harness("experiment", "create", harness.config(SCORED, data={"sleep": 0.02, "hold_at": 250}, **grid))
    urgent = harness.config(batches=3, file="urgent.yaml", resources={"priority": 1}, max_restarts=100)
    chance, commands = random.Random(6), []

    def at_once(*lines):
        commands.extend(harness.start(*line) for line in (*lines, ("queue",), ("experiment", "describe", 1)))

    def pause_and_activate():
        at_once(("experiment", "pause", 1), ("experiment", "activate", 1), ("experiment", "pause", 1))
        wait_for(lambda: all(command.poll() is not None for command in commands))
        harness("experiment", "activate", 1)

    mishaps = [
        lambda: kill(workers(harness)[:1]),
        lambda: kill(harness.processes("harness.scheduler")),
        lambda: kill([*workers(harness), *harness.processes("harness.scheduler")]),
        pause_and_activate,
        lambda: at_once(("experiment", "create", urgent)),
        lambda: at_once(("experiment", "set", "max-slots", 1, chance.choice([1, 2]))),
    ] * 3
    chance.shuffle(mishaps)
    for mishap in mishaps:
        harness("queue")  # any command replaces a scheduler that was killed
        wait_for_training(harness)
        time.sleep(chance.uniform(0, 0.8))
        mishap()
    harness.release()
    for command in commands:
        output = command.communicate()[0]
        assert command.returncode == 0, output
    for experiment in harness.json("experiment", "list"):
        harness("experiment", "wait", experiment["id"])

    trials = harness.json("experiment", "describe", 1, "--metrics")["trials"]
    assert sum(trial["attempts"] for trial in trials) > 12
    for trial, result in zip(trials, calm, strict=True):
        assert saved_state(trial["latest_checkpoint"]["path"]) == saved_state(result.final)
        assert (trial["hyperparameters"], trial["metrics"]) == (
            result.trial["hyperparameters"],
            result.trial["metrics"],
        )
    on_disk = {entry.name for entry in harness.home.glob("experiments/*/trial-*/checkpoints/*")}
    assert on_disk == {checkpoint["uuid"] for checkpoint in harness.json("checkpoint", "list")}
    assert (harness.home / "scheduler.log").read_text() == ""


def test_rungs_samples_and_the_count_of_trials_survive_the_scheduler(harness, lab):
    halving = searcher("async_halving", max_trials=4, num_rungs=2, divisor=2, max_concurrent_trials=1)
    keys = {"hparams": {"x": {"type": "double", "minval": 0, "maxval": 1}}, **halving}
    calm = lab.search(SCORED, **keys)
    (gates := harness.folder / "gates").mkdir()
    # Each trial waits for the test in mid-training and before each rung, so that the kills land on any machine.
    gated = harness.config(SCORED, data={"gates": str(gates), "gates_at": [3, 6, 12]}, **keys)
    running = harness.start("run", gated, stdout=(harness.folder / "output").open("w"))
    chance, kills = random.Random(1), 0
    while True:
        wait_for(lambda: any(gates.iterdir()) or running.poll() is not None)
        if running.poll() is not None:
            break
        schedulers = wait_for(lambda: harness.processes("harness.scheduler"))
        next(gates.iterdir()).unlink()
        time.sleep(chance.uniform(0, 0.15))  # to fall before, in or after the judging of the result
        kills += sum(scheduler.is_running() for scheduler in schedulers)
        kill(schedulers)
    assert (running.returncode, kills > 4) == (0, True)
    trials = harness.json("experiment", "describe", 1)["trials"]
    assert [(t["hyperparameters"], t["batches"]) for t in trials] == [
        (result.trial["hyperparameters"], result.trial["batches"]) for result in calm
    ]
