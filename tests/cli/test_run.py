import os
import pty
import re
import signal
import subprocess
import sys

import pytest

from harness.cli.render.output import DASHBOARD_HINT
from tests.support.lab import saved_state, wait_for

LONG = {"batches": 400, "scheduling_unit": 100}


def final_state(harness, trial_id=1):
    return saved_state(harness.trial(trial_id)["latest_checkpoint"]["path"])


def test_a_run_from_start_to_end_and_again(harness):
    harness.environment["HARNESS_HOME"] = str(home := harness.code / "home")
    harness.home = home
    output = harness("run", harness.config(), "--config", "searcher.max_length.batches=8")
    assert harness.processes() == []
    lines, trial = output.splitlines(), harness.trial()
    assert [line.split()[:3] for line in lines[3:6]] == [
        *(["batch", "4/8", "training"], ["batch", "8/8", "training"], ["batch", "8/8", "validation"]),
    ]
    assert lines[:3] == ["Created experiment 1", DASHBOARD_HINT, "harness: Running on the CPU, with 1 thread."]
    assert lines[-2] == f"Best validation: loss={trial['best_validation']['value']:.6g} at batch 8"
    assert lines[-1] == f"Checkpoint at batch 8: {trial['best_checkpoint']['path']}"
    assert home.stat().st_mode & 0o077 == 0
    assert not (harness.experiment_folder() / "code/home").exists()

    again = harness("run", harness.config(), "--config", "searcher.max_length.batches=8")
    assert "already run as experiment 1" in again
    assert again.splitlines()[-1] == lines[-1]
    assert "Created experiment 2" in harness(
        "run", harness.config(), "--config", "searcher.max_length.batches=8", "--fresh"
    )


@pytest.mark.slow
def test_signals_pause_and_the_same_command_continues(harness, lab):
    config = harness.config(data={"hold_at": 3}, **LONG)
    held = harness.experiment_folder() / "held"
    harness.prefix = ["env", "--default-signal=HUP"]  # pytest itself may run under nohup
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        run = harness.start("run", config, start_new_session=True)
        harness.wait_until_held()
        os.killpg(run.pid, number)
        os.killpg(run.pid, number)
        output = run.communicate()[0]
        assert run.returncode == 128 + number, output
        assert harness.processes() == []
        trial = harness.trial()
        assert f"paused at batch {trial['latest_checkpoint']['batches']}" in output
        assert (trial["state"], trial["restarts"]) == ("PAUSED", 0)
        held.unlink()
    config.write_text(config.read_text() + "\n# A comment is no change.\n")
    (harness.code / "notes.log").write_text("Nor is a log.")
    harness.prefix = ["nohup"]
    run = harness.start("run", config, start_new_session=True)
    harness.wait_until_held()
    os.killpg(run.pid, signal.SIGHUP)
    for _ in range(5):  # batches that a pause would have cut off
        held.unlink()
        harness.wait_until_held()
    harness.release()
    output = run.communicate()[0]
    assert run.returncode == 0, output
    assert "Continuing experiment 1" in output
    assert final_state(harness) == saved_state(lab.run(**LONG).final)


def test_after_every_process_is_killed_the_same_command_continues(harness, lab):
    keys = {"min_checkpoint_period": {"batches": 5}, **LONG}
    config = harness.config(data={"hold_at": 7}, **keys)
    run = harness.start("run", config)
    harness.wait_until_held()
    wait_for(lambda: harness.json("checkpoint", "list"))
    harness.kill_everything()
    run.communicate()
    harness.release()
    output = harness("run", config)
    assert "Continuing experiment 1" in output
    assert "Resuming at batch" in output
    assert harness.trial()["restarts"] == 0
    assert final_state(harness) == saved_state(lab.run(**keys).final)


@pytest.mark.slow
def test_killing_only_the_command_pauses_and_a_change_starts_anew(harness):
    config = harness.config(data={"hold_at": 3}, **LONG)
    run = harness.start("run", config)
    harness.wait_until_held()
    run.kill()
    run.communicate()
    wait_for(lambda: not harness.processes())
    assert harness.trial()["state"] == "PAUSED"

    (harness.code / "noisy.py").write_text("def broken(:\n")
    output = harness("run", config, expect=1)
    assert "The source (noisy.py) changed since experiment 1" in output
    assert re.search(r"To resume experiment 1 at batch \d+: harness experiment activate 1", output)
    assert 'noisy.py", line 1' in output
    assert "Experiment 2 failed. SyntaxError" in output
    assert "The config changed since experiment 2" in harness("run", config, "--config", "max_restarts=4", expect=1)
    assert [e["state"] for e in harness.json("experiment", "list")] == ["PAUSED", "ERROR", "ERROR"]


@pytest.mark.slow
def test_a_terminal_gets_a_live_bar(harness):
    ours, theirs = pty.openpty()
    harness.environment |= {"TERM": "xterm", "COLUMNS": "120"}
    run = harness.start(
        "run", harness.config(data={"hold_at": 5}, **LONG | {"scheduling_unit": 4}), stdout=theirs, stderr=theirs
    )
    os.close(theirs)
    screen = b""
    with pytest.raises(OSError, match="Input/output"):  # how a terminal says that it was closed
        while True:
            screen += os.read(ours, 4096)
            if b"loss=" in screen and "━".encode() in screen:
                harness.release()
    os.close(ours)
    assert run.wait() == 0
    assert all(text in screen.decode() for text in ("━", "training", "/400", "loss=", "Best validation"))


def test_a_pause_is_seen_through_when_the_output_is_closed(harness):
    run = harness.start("run", harness.config(data={"hold_at": 3}, **LONG))
    harness.wait_until_held()
    run.stdout.close()
    run.send_signal(signal.SIGINT)
    assert run.wait() == 130
    assert harness.trial()["latest_checkpoint"]["reason"] == "pause"


@pytest.mark.parametrize("command", [["run"], ["validate"], ["experiment", "create"]], ids=" ".join)
def test_a_bad_file_exits_2_before_torch_is_imported(harness, command):
    config = harness.config(max_restart=1, scheduling_unit="often")
    arguments = [sys.executable, "-X", "importtime", "-m", "harness", *command, config]
    done = subprocess.run(arguments, env=harness.environment, capture_output=True, text=True, check=False)
    assert done.returncode == 2
    assert f"{config}:1: max_restart: unknown key. Did you mean `max_restarts`?" in done.stderr
    assert f"{config}:1: scheduling_unit: expected a whole number" in done.stderr
    assert "| harness.cli.main" in done.stderr
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not harness.home.exists()


def test_a_home_at_rest_is_whole_in_its_database_file(harness):
    harness("experiment", "create", harness.config(), "--paused")
    assert [file.name for file in harness.home.glob("harness.db*")] == ["harness.db"]
    assert [experiment["state"] for experiment in harness.json("experiment", "list")] == ["PAUSED"]


def test_other_bad_input(harness):
    config = harness.config()
    assert "cannot be read: No such file" in harness("run", "absent.yaml", expect=2)
    assert "cannot be read: Is a directory" in harness("run", harness.code, expect=2)
    assert "is not a folder" in harness("run", config, "absent", expect=2)
    assert "There is no experiment 9" in harness("experiment", "pause", 9, expect=2)
    assert "There is no trial 9" in harness("trial", "logs", 9, expect=2)
    harness.environment["HARNESS_SLOTS"] = "many"
    assert "HARNESS_SLOTS is 'many'" in harness("run", config, expect=2)
    assert harness.json("experiment", "list") == []
    (harness.home / "harness.db").write_text("not a database" * 100)
    assert "harness.db cannot be used" in harness("experiment", "list", expect=1)
    harness.environment["HARNESS_HOME"] = str(config)
    assert "Set HARNESS_HOME" in harness("experiment", "list", expect=2)


def test_validate_reports_each_file(harness):
    good, bad = harness.config(), harness.config(file="bad.yaml", max_restarts=-1)
    assert harness("validate", good) == f"{good}: valid\n"
    first, second = harness.json("validate", good, bad, expect=2)
    assert (first["valid"], first["config"]["checkpoint_policy"]) == (True, "best")
    assert second["errors"] == [
        {"source": str(bad), "line": 1, "key": "max_restarts", "message": "expected at least 0, got -1."}
    ]


@pytest.mark.parametrize("output", [subprocess.DEVNULL, subprocess.PIPE], ids=["a flood", "nobody reads"])
@pytest.mark.slow
def test_no_amount_of_output_keeps_a_signal_from_pausing(harness, output):
    process = harness.start("run", harness.config("unattended:Floods", 100_000, data={"hold_at": 100}), stdout=output)
    harness.wait_until_held()
    process.terminate()
    assert process.wait(60) == 128 + signal.SIGTERM
    assert harness.trial()["state"] == "PAUSED"
