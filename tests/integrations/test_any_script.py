"""Scripts that train through nothing that the harness knows."""

import signal
import time

import pytest

from harness.scheduler.preemption import SECONDS_BETWEEN_LOOKS
from harness.service import control
from tests.support.lab import Result, wait_for

SAVES_ON_SIGTERM = """
import pathlib, signal, sys, time

def save(*_):
    time.sleep(0.3)
    print("saving")
    pathlib.Path("saved").touch()
    sys.exit(0)

if not pathlib.Path("saved").exists():
    signal.signal(signal.SIGTERM, save)
    pathlib.Path("../../held").touch()
    time.sleep(100)
"""
REPORTS = """
import sys, harness

rate = float(sys.argv[1]) if sys.argv[1:] else harness.hyperparameters()["lr"]
for epoch in range(1, 5):
    harness.report(group="training", step=10 * epoch, rate=rate)
    harness.report({"loss": rate / epoch})
assert "torch" not in sys.modules
open("finished", "w")
"""
GRID = {
    "hparams": {"lr": {"type": "categorical", "vals": [3, 1, 2]}},
    "searcher": {"name": "grid", "max_length": None, "max_concurrent_trials": 1},
}


@pytest.mark.parametrize(
    "entrypoint",
    [
        "python script.py && touch published",
        "bash wrapper.sh",
        "python script.py | tee log; touch published",
        "python -c \"import os; os.system('python script.py'); open('published', 'w')\"",
    ],
)
def test_a_pause_signals_the_script_and_keeps_its_folder(lab, entrypoint):
    lab.write("script.py", SAVES_ON_SIGTERM)
    lab.write("wrapper.sh", "python script.py\ntouch published\n")
    number = lab.submit(entrypoint)
    lab.until_held()
    control.pause(lab.store, number)
    folder = lab.finish(number, "PAUSED").working_folder
    assert ((folder / "saved").exists(), (folder / "published").exists()) == (True, False)
    control.activate(lab.store, number)
    assert lab.finish(number).trial["restarts"] == 0
    assert (folder / "published").exists()


def test_a_script_that_has_never_saved_is_preempted_only_if_its_config_allows(lab):
    lab.write("script.py", SAVES_ON_SIGTERM)
    number = lab.submit("python script.py", resources={"slots_per_trial": 4})
    lab.until_held()
    urgent = lab.submit("true", resources={"priority": 1})
    deadline = time.monotonic() + 1.5 * SECONDS_BETWEEN_LOOKS
    lab.until(lambda: time.monotonic() > deadline)
    assert [each.asked_to_stop_at for each in lab.store.running_attempts()] == [None]
    control.set_keys(lab.store, number, {"resources.preemptible": True})
    lab.finish(urgent)
    assert Result(lab, number).trial["attempts"] == 2


@pytest.mark.parametrize("entrypoint", ["python script.py {{lr}}", "python script.py"])
def test_a_search_ranks_what_a_script_reports(lab, entrypoint):
    lab.write("script.py", REPORTS)
    results = lab.search(entrypoint, **GRID)
    assert [each.trial["best_validation"]["value"] for each in results] == [0.75, 0.25, 0.5]
    assert results[1].history("rate") == [(10, 1), (20, 1), (30, 1), (40, 1)]


def test_a_search_stops_a_script_at_a_rung_and_lets_the_winner_finish(lab):
    lab.write("script.py", REPORTS)
    searcher = {"name": "async_halving", "num_rungs": 2, "divisor": 2, "max_trials": 2, "max_length": {"batches": 4}}
    results = lab.search(
        "python script.py {{lr}}", hparams={"lr": {"type": "double", "minval": 1, "maxval": 2}}, searcher=searcher
    )
    results.sort(key=lambda each: each.trial["hyperparameters"]["lr"])
    assert [
        (each.history(group="validation")[-1][0], (each.working_folder / "finished").exists()) for each in results
    ] == [(4, True), (2, False)]


def test_a_search_whose_script_never_reads_its_samples_fails_at_its_first_trial(lab):
    lab.write("script.py", REPORTS)
    (only,) = lab.search("python script.py 1", expect="ERROR", **GRID)
    assert "The search varies lr, which the script never read" in only.trial["message"]


def test_a_command_needs_no_config_and_a_pause_says_what_it_loses(harness):
    (harness.folder / "train.py").write_text(
        f"{SAVES_ON_SIGTERM}\nimport harness; harness.report(val_loss=float(sys.argv[2]))"
    )
    command = "run", "--", "python", "train.py", "--lr", "0.25"
    first = harness.start(*command)
    harness.wait_until_held()
    assert [each["is_preemptible"] for each in harness.json("queue")["running"]] == [False]
    first.send_signal(signal.SIGINT)
    assert "Trial 1 has never saved a checkpoint. It gets SIGTERM, and loses the " in first.communicate()[0]
    output = harness(*command)
    assert "Continuing experiment 1" in output
    assert "Best validation: loss=0.25 at batch 1" in output
    assert "Put `--` before a command" in harness("run", "python", "train.py", expect=2)


@pytest.mark.slow
def test_torchruns_ranks_end_with_their_trial(harness):
    (harness.code / "idle.py").write_text("import time\nopen('../../held', 'w')\ntime.sleep(300)")
    harness("experiment", "create", harness.config("torchrun --standalone idle.py"))
    harness.wait_until_held()
    assert len(harness.processes("idle.py")) == 2
    harness("experiment", "kill", 1)
    wait_for(lambda: not harness.processes("idle.py"), 20)
