"""A search through the command and the client."""

import csv
import io
import json
import os
import pty
import re
import signal
import urllib.request

import pytest

import harness as package
from harness import client
from tests.scheduler.test_searches import SCORED, choices, searcher
from tests.support.lab import make_config, wait_for

GRID = {"hparams": choices(3, 1, 2), "min_validation_period": {"batches": 2}, **searcher("grid")}


@pytest.fixture
def command(harness, lab):
    """On the lab's home, whose trials start sooner."""
    harness.home = lab.store.home.root
    harness.environment["HARNESS_HOME"] = str(harness.home)
    return harness


def test_describe_ranks_and_download_copies_the_best(lab, command):
    lab.search(SCORED, 4, **GRID)
    rows = [line.split() for line in command("experiment", "describe", 1).splitlines() if "COMPLETED  4" in line]
    assert [(row[0], row[1], row[5], row[6]) for row in rows] == [
        ("1", "2", "▄▄", "1"),
        ("2", "3", "▄▄", "2"),
        ("3", "1", "▄▄", "3"),
    ]
    assert "[trial 3] batch 4/4" in command("experiment", "logs", 1)
    for _ in range(2):
        copies = command.json("experiment", "download", 1, "--top-n", 2, "-o", "best")
    assert [copy["trial_id"] for copy in copies] == [2, 3]
    assert package.load_trial(command.folder / "best" / copies[0]["uuid"]).x == 1


def test_csv_keeps_numbers_and_lets_no_text_become_a_formula(lab, command):
    result = lab.run("searched:Wordy", 4)
    header, training, validation = csv.reader(io.StringIO(command("experiment", "metrics", 1, "--csv")))
    assert header[:4] == ["trial_id", "group", "batches", "loss"]
    assert float(training[3]) == result.history()[0][1]
    cells = dict(zip(header, validation, strict=True))
    assert [cells[name] for name in ("loss", "'=name", "spaced", "list", "plain")] == [
        "-1.5",
        "'=1+1",
        "' @cmd",
        "[1, 2]",
        "a,b\n=c",
    ]
    (row,) = command.json("experiment", "metrics", 1, "--group", "validation")
    assert row["metrics"]["=name"] == "=1+1"


@pytest.mark.slow
def test_the_client_runs_pauses_and_fetches(command, monkeypatch):
    monkeypatch.chdir(command.folder)
    config = make_config(SCORED, 4, choices(2, 1), {"hold_at": 1}, **searcher("grid"))
    experiment = client.create_experiment(config, command.code, overrides=["resources.max_slots=1"])
    command.wait_until_held()
    experiment.pause()
    assert experiment.wait() == "PAUSED"
    experiment.set_max_slots(None)
    experiment.activate()
    with pytest.raises(TimeoutError):
        experiment.wait(timeout=0)
    command.release()
    assert experiment.wait() == client.get_experiment(1).state == "COMPLETED"
    best, _ = experiment.list_trials()
    assert [(each.trial_id, each.metrics["score"]) for each in experiment.iter_metrics("validation")] == [
        (1, 2),
        (2, 1),
    ]
    assert (best.hparams["x"], best.list_checkpoints()) == (1, [experiment.top_checkpoint()])
    assert package.load_trial(experiment.top_checkpoint().download()).x == 1
    with pytest.raises(package.HarnessError, match="There is no experiment 9"):
        client.get_experiment(9)
    with pytest.raises(package.HarnessError, match=r"the config: searcher\.max_trials: is required"):
        client.create_experiment(make_config(**searcher("random")), command.code)


@pytest.mark.slow
def test_a_terminal_shows_live_standings_and_ctrl_c_pauses_the_search(harness):
    config = harness.config(SCORED, 40, data={"hold_at": 5}, **GRID)
    ours, theirs = pty.openpty()
    harness.environment |= {"TERM": "xterm", "COLUMNS": "120"}
    running, seen = harness.start("run", config, stdout=theirs, stderr=theirs), bytearray()
    wait_for(lambda: seen.extend(os.read(ours, 1 << 16)) or re.search(rb"1 +2 +RUNNING +\d+ +1 ", seen))
    running.send_signal(signal.SIGINT)
    wait_for(lambda: seen.extend(os.read(ours, 1 << 16)) or b"is paused. The same command continues it." in seen)
    assert running.wait() == 130
    harness.release()
    output = harness("run", config)
    assert "Trial 3 completed after 40 batches: score=2 at batch 2" in output
    assert "completed after 3 trials and 120 batches.\nBest trial: 2, with score=1" in output


@pytest.mark.slow
def test_tensorboard_serves_each_trial_with_an_unbroken_curve(lab, command):
    keys = {"scheduling_unit": 1, "min_checkpoint_period": {"batches": 5}, "max_restarts": 1}
    results = lab.search(SCORED, 12, choices(1, 2), {"kill_once_at": 9, "sleep": 0.15}, **searcher("grid"), **keys)
    server = command.start("tensorboard", 1, "--port", 0)
    address = next(found[0] for line in server.stdout if (found := re.search(r"http://127\.0\.0\.1:\d+", line)))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def points(trial):
        try:
            query = f"run=experiment-1/trial-{trial}&tag=training/loss"
            return [
                tuple(point[1:]) for point in json.load(opener.open(f"{address}/data/plugin/scalars/scalars?{query}"))
            ]
        except OSError:
            return None

    assert wait_for(lambda: [points(1), points(2)] == [result.history() for result in results])
    server.terminate()
    server.communicate()
    assert [process for process in command.processes() if "tensorboard.main" in process.cmdline()] == []
