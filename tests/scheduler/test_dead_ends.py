"""Whatever dies or is deleted, experiments go on or end, with no command typed."""

import json
import shutil
import subprocess
import sys
import sysconfig
import time
import venv

import psutil
import pytest

from harness.scheduler.attempts import watch
from harness.service import control
from harness.system.locks import is_held
from tests.scheduler.test_searches import choices, searcher
from tests.support.lab import wait_for

WAITS = "touch ../../held; until test -e ../../released; do sleep .02; done"


def the_one(harness, word):
    return wait_for(lambda: len(found := harness.processes(word)) == 1 and found)[0]


def another_python(folder):
    venv.create(folder, symlinks=True)
    site = sysconfig.get_path("purelib")
    (next(folder.glob("lib/*/site-packages")) / "outer.pth").write_text(f"import site; site.addsitedir({site!r})")
    return folder / "bin/python"


def run_with(python, harness, *arguments):
    subprocess.run([python, "-m", "harness", *map(str, arguments)], env=harness.environment, check=True)


def test_the_scheduler_and_its_keeper_bring_each_other_back(harness):
    harness("experiment", "create", harness.config(f"{WAITS}; test $DET_ALLOCATION_ID = 1.1.2", max_restarts=1))
    harness.wait_until_held()
    for word in ("harness.scheduler", "harness-keeper", "harness.scheduler"):
        before = the_one(harness, "harness.scheduler")
        the_one(harness, word).kill()
        wait_for(lambda before=before: the_one(harness, "harness.scheduler") != before)
    harness.release()
    wait_for(lambda: not harness.processes())
    assert (harness.trial()["state"], harness.trial()["attempts"]) == ("COMPLETED", 2)


@pytest.mark.slow
def test_an_empty_home_in_its_place_is_not_taken_for_one_that_is_away(harness):
    harness("experiment", "create", harness.config(WAITS))
    harness.wait_until_held()
    away = harness.home.rename(harness.folder / "away")
    wait_for(lambda: not is_held(away / "scheduler.lock"))
    assert harness.json("experiment", "list") == []
    time.sleep(1.5)  # Nothing shows that the scheduler has looked at the new home.
    shutil.rmtree(harness.home)
    away.rename(harness.home)
    harness.release()
    wait_for(lambda: json.loads((harness.experiment_folder() / "experiment.json").read_text())["state"] == "COMPLETED")


@pytest.mark.slow
def test_a_deleted_home_leaves_no_scheduler(harness):
    harness("experiment", "create", harness.config(WAITS))
    harness.wait_until_held()
    scheduler = the_one(harness, "harness.scheduler")
    keeper = scheduler.parent()
    for process in (scheduler, *harness.workers()):
        process.suspend()
    shutil.rmtree(harness.home)
    scheduler.resume()
    wait_for(lambda: not {scheduler, keeper} & set(harness.processes()), 30)
    assert not harness.home.exists()


@pytest.mark.slow
def test_a_deleted_python_fails_its_experiment_by_name_and_the_rest_go_on(harness):
    harness.environment["HARNESS_SLOTS"] = "1"
    python = another_python(harness.folder / "venv")
    run_with(python, harness, "experiment", "create", harness.config(WAITS))  # The scheduler runs in it too.
    run_with(python, harness, "experiment", "create", harness.config(hparams=choices(1, 2, 3), **searcher("grid")))
    harness("experiment", "create", harness.config("true"))
    harness.wait_until_held()
    shutil.rmtree(python.parents[1])
    harness.release()
    wait_for(lambda: not harness.processes())
    assert [each["state"] for each in harness.json("experiment", "list")] == ["COMPLETED", "ERROR", "COMPLETED"]
    (trial,) = harness.json("experiment", "list-trials", 2)
    assert f"The experiment's Python, {python}, is gone" in trial["message"]


@pytest.mark.slow
def test_an_experiment_keeps_its_python_while_that_exists(harness):
    python = another_python(harness.folder / "venv")
    run_with(
        python, harness, "experiment", "create", harness.config("python -c 'import sys; print(sys.prefix)'"), "--paused"
    )
    for command, prefix in (("activate", python.parents[1]), ("continue", python.parents[1]), ("continue", sys.prefix)):
        if prefix == sys.prefix:
            shutil.rmtree(python.parents[1])
        harness("experiment", command, 1)
        harness("experiment", "wait", 1)
        assert harness("trial", "logs", 1).splitlines()[-1] == str(prefix)


@pytest.mark.parametrize("kills", [control.kill, control.kill_trial])
def test_kill_ends_a_worker_that_no_signal_reaches(lab, monkeypatch, executor, kills):
    monkeypatch.setattr(watch, "_SECONDS_TO_DIE", 0.2)
    lab.submit(WAITS)
    lab.until_held()
    lock = lab.store.home.attempt(1, 1, 1).lock
    worker = psutil.Process(int(lock.read_text().split()[0]))
    lock.write_text("")  # Without its id, the executor cannot kill it.
    kills(lab.store, 1)
    assert "is given up" in lab.finish(1, expect="CANCELED").log
    assert worker.is_running()
    lab.release(1)
    worker.wait()
