import pytest

from harness.config.loading import config_from
from harness.policy.restarts import Evidence, NextStep, decide, ending_of
from harness.policy.retention import passed_over
from harness.protocol.events import Ended
from harness.protocol.faults import Fault, RestartState
from tests.support.lab import make_config

CRASH, DONE, PAUSE = Ended("failed", "It crashed."), Ended("completed"), Ended("paused")
OUTAGE = CRASH.during("The disk is full.")


def raised(text, batch):
    return Ended("failed", text, Fault.of_exception(text, batch))


def decisions(*endings, max_restarts=2, waits=False):
    """Decide each in turn. A pair is an ending with the position of the furthest checkpoint."""
    config = config_from(make_config(max_restarts=max_restarts) | {"runtime": {}})
    state, made = RestartState(), []
    for number, each in enumerate(endings, start=1):
        ending, saved = each if isinstance(each, tuple) else (each, state.saved_batches)
        made.append(decide(number, ending, state, saved, config, waits))
        state = made[-1].state
    return made


def steps(*endings, **keys):
    return " ".join(decision.step.name for decision in decisions(*endings, **keys))


@pytest.mark.parametrize(
    ("outcome", "max_restarts", "waits", "step"),
    [
        ("completed", 0, False, NextStep.COMPLETE),
        ("invalid", 5, False, NextStep.COMPLETE),
        ("paused", 0, False, NextStep.RESUME),
        ("paused", 0, True, NextStep.WAIT),
        ("held", 5, False, NextStep.WAIT),
        ("failed", 1, False, NextStep.RESTART),
        ("failed", 1, True, NextStep.RESTART),
        ("failed", 0, False, NextStep.FAIL),
        ("broken", 5, False, NextStep.FAIL),
    ],
)
def test_what_follows_an_outcome(outcome, max_restarts, waits, step):
    assert decisions(Ended(outcome), max_restarts=max_restarts, waits=waits)[0].step is step


def test_only_failures_with_no_further_checkpoint_between_them_add_up():
    assert set(steps(*((CRASH, saved) for saved in range(1, 50)), max_restarts=1).split()) == {"RESTART"}
    assert steps(CRASH, CRASH, (PAUSE, 5), CRASH, CRASH, CRASH) == "RESTART RESTART RESUME RESTART RESTART FAIL"
    assert steps(CRASH, PAUSE, OUTAGE, CRASH, CRASH) == "RESTART RESUME WAIT_FOR_THE_DISK RESTART FAIL"
    assert steps((CRASH, 8), (CRASH, 4), (CRASH, 8)) == "RESTART RESTART FAIL"


def test_restarts_back_off_until_there_is_progress():
    made = decisions(*[CRASH] * 11, (CRASH, 1), max_restarts=20)
    assert [each.delay for each in made] == [0, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300, 0]
    assert decisions(*[CRASH] * 2000, max_restarts=2000)[-1].delay == 300


def test_outages_back_off_too_and_one_that_the_scheduler_never_sees_ends_the_trial():
    made = decisions(*[OUTAGE] * 13, max_restarts=0)
    assert [(each.step.name, each.delay) for each in made[-2:]] == [("WAIT_FOR_THE_DISK", 300), ("FAIL", 0)]


@pytest.mark.parametrize("fault", [Fault("nonfinite", 4), Fault("skippable", 3, skips=(3,))])
def test_a_replay_that_finds_nothing_new_is_the_last(fault):
    assert steps(*[Ended("failed", "NaN.", fault)] * 2) == "REPLAY DIVERGE"


@pytest.mark.parametrize(
    ("endings", "last"),
    [
        ([raised("KeyError: 1", 7), raised("KeyError: 1", 7)], "FAIL"),
        ([raised("KeyError: 1", 7), (CRASH, 6), PAUSE, raised("KeyError: 1", 7)], "FAIL"),
        ([raised("<Net at 0x7f3a2c001230>", None), raised("<Net at 0x7f99aa004560>", None)], "FAIL"),
        ([raised("KeyError: 1", 7), raised("KeyError: 1", 8)], "RESTART"),
        ([raised("KeyError: 1", 7), raised("KeyError: 2", 7)], "RESTART"),
        ([CRASH, CRASH], "RESTART"),
        ([raised("OSError: Caught in a worker. [Errno 116] Stale file handle", 7)] * 2, "RESTART"),
        ([raised("requests.exceptions.ReadTimeout: slow", 7)] * 2, "RESTART"),
        ([raised("FileNotFoundError: [Errno 2] No such file", 7)] * 2, "FAIL"),
    ],
)
def test_the_same_exception_at_the_same_batch_twice_ends_the_trial(endings, last):
    assert steps(*endings, max_restarts=9).split()[-1] == last


def test_weights_that_are_not_finite_are_replayed_and_spend_no_restart():
    faults = (
        Fault("nonfinite", 20),
        Fault("skippable", 13, skips=(12, 13)),
        Fault("nonfinite", 40),
        Fault("diverged", 33),
    )
    made = decisions(*(Ended("failed", "NaN.", fault) for fault in faults), max_restarts=0)
    assert [(each.step.name, each.state.suspect_until) for each in made] == [
        *(("REPLAY", 20), ("REPLAY", 0), ("REPLAY", 40), ("DIVERGE", 40))
    ]
    assert made[-1].state.forgiven() == RestartState(skipped_batches=(12, 13))


def test_an_outage_excuses_a_crash_and_nothing_else():
    diverged = Ended("failed", "NaN.", Fault("diverged", 3))
    endings = [
        ending_of(Evidence(each, CRASH, outage="Full.")) for each in (None, raised("OSError", 1), diverged, DONE)
    ]
    assert [each.fault and each.fault.kind for each in endings] == ["outage", "outage", "diverged", None]


@pytest.mark.parametrize(
    ("evidence", "outcome"),
    [
        (Evidence(None, CRASH), "failed"),
        (Evidence(DONE, CRASH), "completed"),
        (Evidence(DONE, CRASH, trunk=(4, 4)), "paused"),
        (Evidence(DONE, CRASH, trunk=(4, 3)), "broken"),
        (Evidence(Ended("paused"), CRASH, trunk=(4, 6)), "broken"),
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
    assert [each.note for each in decisions(CRASH, CRASH, CRASH)] == [
        "Attempt 1 failed, using restart 1 of 2. It crashed.",
        "Attempt 2 failed, using restart 2 of 2 in 2 seconds. It crashed.",
        "Attempt 3 failed, and max_restarts (2) is used up, with no new checkpoint in between. It crashed.",
    ]


def test_the_checkpoints_before_the_resumed_one_were_passed_over():
    assert [passed_over("cba", uuid) for uuid in ("c", "a", None)] == [[], ["c", "b"], ["c", "b", "a"]]


def test_damage_that_a_restore_meets_is_excused_once_for_each_checkpoint():
    damage = Ended("failed", "It is damaged.", Fault("damage"))
    assert steps(damage, (damage, 8), damage, max_restarts=0) == "REPLAY REPLAY FAIL"
    assert decisions(damage)[0].state.has_met_damage
