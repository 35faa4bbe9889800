"""What every executor has to do, checked on each through the scheduler that the command starts."""

import contextlib
import signal

import pytest

from harness.executors.registry import EXECUTORS
from harness.store.home import Home
from harness.store.store import Store
from tests.support.lab import wait_for

# Waits until it is released or told to stop, and fails once if a file tells it to.
SCRIPT = """
echo "attempt $DET_ALLOCATION_ID sees $GREETING"; touch ../../held
until test -e ../../released || test -e "$HARNESS_ATTEMPT/stop"; do sleep 0.05; done
test -e "$HARNESS_ATTEMPT/stop" && kill -TERM $PPID && sleep 0.2 && exit 1
rm ../../fail-once 2>/dev/null && exit 3
exit 0
"""


@pytest.fixture(params=[pytest.param("local", marks=pytest.mark.slow), pytest.param("slurm", marks=pytest.mark.slurm)])
def name(request, harness):
    """Start an experiment on that executor, and wait until its first attempt runs."""
    if request.param == "slurm":
        request.getfixturevalue("slurm")
    harness.environment["GREETING"] = "hello"
    config = harness.config(["sh", "-c", SCRIPT], runtime={"executor": request.param}, max_restarts=1)
    harness("experiment", "create", config)
    harness.wait_until_held()
    return request.param


def attempts(harness):
    """Return each attempt's record and folder."""
    with contextlib.closing(Store(Home(harness.home), read_only=True)) as store:
        return [(attempt, store.folder_of(attempt)) for attempt in store.attempts(1)]


def outcomes(harness):
    return [attempt.outcome for attempt, _ in attempts(harness)]


def test_both_are_covered():
    assert set(EXECUTORS) == {"local", "slurm"}


def test_an_attempt_outlives_its_scheduler_and_its_end_is_recorded(harness, name):
    ((attempt, folder),), executor = attempts(harness), EXECUTORS[name]
    assert [each.name for each in EXECUTORS.values() if each.has_started(folder)] == [attempt.executor] == [name]
    assert (executor.may_be_running(folder), executor.is_queued(folder, attempt)) == (True, False)
    (scheduler,) = harness.processes("harness.scheduler")
    scheduler.send_signal(signal.SIGKILL)
    harness.release()
    wait_for(lambda: not executor.may_be_running(folder))
    harness("experiment", "wait", 1)
    ((attempt, _),) = attempts(harness)
    assert (attempt.outcome, attempt.started_at <= attempt.ended_at) == ("completed", True)
    assert "attempt 1.1.1 sees hello" in harness("trial", "logs", 1)
    assert not [file for file in folder.path.rglob("*.json") if "hello" in file.read_text()]


def test_a_stop_spends_no_restart_and_a_failure_spends_one(harness, name):
    harness("experiment", "pause", 1)
    assert "PAUSED" in harness("experiment", "wait", 1, expect=1)
    (harness.experiment_folder() / "fail-once").touch()
    harness.release()
    harness("experiment", "activate", 1)
    harness("experiment", "wait", 1)
    assert (outcomes(harness), harness.trial()["restarts"]) == (["paused", "failed", "completed"], 1)


def test_a_kill_leaves_no_process(harness, name):
    harness("experiment", "kill", 1)
    assert "CANCELED" in harness("experiment", "wait", 1, expect=1)
    wait_for(lambda: not harness.processes(), 30)
    assert (outcomes(harness), harness.trial()["restarts"]) == (["paused"], 0)
