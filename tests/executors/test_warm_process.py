"""Workers that fork from a warm process, and commands that import little."""

import ast
import gzip
import subprocess
import sys
import zipfile

import pytest

from harness.cli.main import cli
from tests.support.lab import wait_for

TWO = {"searcher": {"name": "random", "max_trials": 2, "max_concurrent_trials": 1}}


def facts(harness, experiment, trial):
    return ast.literal_eval((harness.working_folder(experiment, trial) / f"trial-{trial}.facts").read_text())


@pytest.mark.oldest_torch
def test_a_forked_worker_starts_clean_and_ends_as_any_process_does(harness):
    (harness.folder / "beside.py").write_text("import zipfile\nARCHIVE = zipfile.ZipFile('beside.zip', 'w')")
    harness.environment["PYTHONPATH"] = str(harness.folder)
    harness("run", harness.config("starts:Starts", 2, data={"imports": ["beside"]}, **TWO))
    assert zipfile.is_zipfile(harness.working_folder() / "beside.zip")
    first, second = facts(harness, 1, 1), facts(harness, 1, 2)
    assert first == second
    assert (first[0], first[3]) == (True, False)
    for stem in (harness.working_folder(1, n) / f"trial-{n}" for n in (1, 2)):
        assert stem.with_suffix(".txt").read_text() == "unflushed"
        for suffix in (".gz", ".buffered"):
            assert gzip.decompress(stem.with_suffix(suffix).read_bytes()) == b"unflushed"
        assert stem.with_suffix(".atexit").exists()
        assert stem.with_suffix(".thread").exists()
    wait_for(lambda: not harness.processes(), 10)


@pytest.mark.slow
def test_a_worker_that_a_thread_keeps_alive_is_killed_and_its_trial_completes(harness):
    harness("run", harness.config("starts:Starts", 2, data={"lingers": True}))
    trial = harness.trial()
    assert (trial["state"], trial["attempts"]) == ("COMPLETED", 1)
    assert "The worker is killed, 30 seconds after its end. Stop the trial's threads" in harness("trial", "logs", 1)
    wait_for(lambda: not harness.processes(), 10)


@pytest.mark.slow
def test_a_variable_that_is_read_early_takes_effect_beside_a_warm_process(harness):
    harness("experiment", "create", harness.config("starts:Starts", 400, data={"hold_at": 1}))
    harness.wait_until_held()
    variables = {"environment_variables": ["ATEN_CPU_CAPABILITY=default"]}
    harness("run", harness.config("starts:Starts", 2, environment=variables))
    assert facts(harness, 2, 2)[2] == "DEFAULT"
    assert facts(harness, 2, 2)[1] != facts(harness, 1, 1)[1]


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["variable", "name"])
def test_code_that_would_notice_the_warm_process_starts_cold(harness, cause):
    if cause == "variable":
        text = (
            "import os; os.environ['TORCH_COMPILE_DISABLE'] = '1'; import torch._dynamo as d; assert d.config.disable"
        )
    else:
        (harness.code / "pstats.py").write_text("from_the_trial = True")
        text = "from pstats import from_the_trial"
    (harness.code / "main.py").write_text(f"{text}\nfrom starts import Starts")
    harness("run", harness.config("main:Starts", 2))
    assert not facts(harness, 1, 1)[0]


@pytest.mark.slow
def test_the_death_of_the_warm_process_costs_no_restart(harness):
    def the_warm_one(other_than=()):
        """A worker has the same command line, and is not known as one while it exits."""
        return next(
            iter(set(harness.processes("harness.executors.local.warm_process")) - {*harness.workers(), *other_than}),
            None,
        )

    harness("experiment", "create", harness.config("starts:Starts", 400, data={"hold_at": 1}, **TWO))
    harness.wait_until_held()
    earlier = harness.processes()
    the_warm_one().kill()  # under a running worker
    harness.release()
    first_has_ended = (harness.working_folder() / "trial-1.atexit").exists
    wait_for(lambda: first_has_ended() and the_warm_one(earlier)).kill()  # while it imports
    harness("experiment", "wait", 1)
    assert [(harness.trial(n)["attempts"], facts(harness, 1, n)[0]) for n in (1, 2)] == [(1, True), (1, False)]


@pytest.mark.parametrize("arguments", [["--help"], ["experiment", "list"]])
def test_quick_commands_import_nothing_heavy(harness, arguments):
    command = [sys.executable, "-X", "importtime", "-c", "from harness.cli.main import main; main()", *arguments]
    done = subprocess.run(command, env=harness.environment, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "numpy", "fsspec", "yaml"}


def test_every_command_that_help_lists_can_be_loaded():
    pending = [cli]
    while pending:
        group = pending.pop()
        commands = [group.get_command(None, name) for name in group.list_commands(None)]
        assert [command.name for command in commands] == group.list_commands(None)
        pending += [command for command in commands if hasattr(command, "commands")]
