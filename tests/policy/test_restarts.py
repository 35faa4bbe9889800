import pytest

from harness.policy.restarts import Evidence, NextStep, ending_of, log_line, next_step
from harness.policy.retention import passed_over
from harness.protocol.events import Ended

CRASH, DONE = Ended("failed", "It crashed."), Ended("completed")


@pytest.mark.parametrize(
    ("outcome", "restarts_left", "waits", "step"),
    [
        ("completed", 0, False, NextStep.COMPLETE),
        ("invalid", 5, False, NextStep.COMPLETE),
        ("paused", 0, False, NextStep.RESUME),
        ("paused", 0, True, NextStep.WAIT),
        ("held", 5, False, NextStep.WAIT),
        ("failed", 1, False, NextStep.RESTART),
        ("failed", 1, True, NextStep.RESTART),
        ("failed", 0, False, NextStep.FAIL),
        ("failed", -1, False, NextStep.FAIL),
        ("broken", 5, False, NextStep.FAIL),
    ],
)
def test_what_follows_an_outcome(outcome, restarts_left, waits, step):
    assert next_step(outcome, restarts_left, waits) is step


@pytest.mark.parametrize(
    ("evidence", "outcome"),
    [
        (Evidence(None, CRASH), "failed"),
        (Evidence(DONE, CRASH), "completed"),
        (Evidence(None, CRASH, was_killed=True), "paused"),
        (Evidence(DONE, CRASH, was_killed=True), "completed"),
        (Evidence(DONE, CRASH, missing_metric="No loss."), "broken"),
        (Evidence(CRASH, CRASH, missing_metric="No loss."), "failed"),
        (Evidence(Ended("broken", "No module."), CRASH, predates_upgrade=True), "paused"),
        (Evidence(DONE, CRASH, predates_upgrade=True), "completed"),
    ],
)
def test_which_ending_counts(evidence, outcome):
    assert ending_of(evidence).outcome == outcome


def test_the_log_counts_the_restarts():
    assert log_line(CRASH, 2, 1, 2) == "Attempt 2 failed, using restart 2 of 2. It crashed."
    assert log_line(CRASH, 3, 2, 2) == "Attempt 3 failed, and max_restarts (2) is used up. It crashed."


def test_the_checkpoints_before_the_resumed_one_were_passed_over():
    assert [passed_over("cba", uuid) for uuid in ("c", "a", None)] == [[], ["c", "b"], ["c", "b", "a"]]
