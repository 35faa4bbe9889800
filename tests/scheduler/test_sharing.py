import pytest

from harness.service import control
from harness.service.queries import queue
from tests.scheduler.test_searches import SCORED, choices, searcher
from tests.support.layouts import on

HELD = {"batches": 300, "data": {"hold_at": 1}, "scheduling_unit": 100}


def holding(lab):
    return sorted(each["experiment_id"] for each in queue.describe_queue(lab.store)["running"] if each["batches"])


def test_an_urgent_trial_pauses_another_which_resumes_by_itself_to_the_same_bits(lab, monkeypatch):
    monkeypatch.setenv("HARNESS_SLOTS", "1")
    lab.submit(**HELD)
    lab.until(lambda: holding(lab) == [1])
    lab.submit(resources={"priority": 1}, **HELD)
    lab.until(lambda: holding(lab) == [2])
    assert [each["experiment_id"] for each in queue.describe_queue(lab.store)["waiting"]] == [1]
    control.set_resource(lab.store, 1, "priority", 0)
    lab.until(lambda: holding(lab) == [1])
    lab.release(1, 2)
    first, second = lab.finish(1), lab.finish(2)
    assert "Pausing to make room for experiment 2" in first.log
    assert [(each.trial["attempts"], each.trial["restarts"]) for each in (first, second)] == [(2, 0), (2, 0)]
    first.assert_equals(lab.run(batches=300, scheduling_unit=100))


def test_searches_share_alike_and_max_slots_acts_at_once(lab):
    keys = {"hparams": choices(1, 2, 3, 4), **searcher("grid"), **HELD}
    lab.submit(SCORED, **keys)
    lab.until(lambda: holding(lab) == [1] * 4)
    lab.submit(SCORED, **keys)
    lab.until(lambda: holding(lab) == [1, 1, 2, 2])
    control.set_resource(lab.store, 1, "max_slots", 1)
    lab.until(lambda: holding(lab) == [1, 2, 2, 2])
    assert {trial.restarts for trial in lab.store.trials(1)} == {0}


@pytest.mark.slow
def test_a_trial_that_needs_every_slot_gets_its_turn_within_a_search(lab, monkeypatch):
    monkeypatch.setenv("HARNESS_SLOTS", "2")
    lab.submit(SCORED, 4, data={"sleep": 0.1}, **searcher("random", max_trials=1000))
    lab.until(lambda: len(lab.store.trials(1)) >= 3)
    before = len(lab.store.trials(1))
    lab.submit(**on(2))
    lab.until(lambda: lab.store.experiment(2).state == "COMPLETED")
    assert len(lab.store.trials(1)) <= before + 3


def test_a_trial_that_ignores_a_stop_is_killed_and_spends_no_restart(lab):
    lab.submit("searched:Deaf", preemption_timeout=0.5)
    lab.until_held()
    control.pause(lab.store, 1)
    paused = lab.finish(1, expect="PAUSED")
    assert "had not stopped after preemption_timeout (0.5 seconds), so it was killed" in paused.log
    assert lab.resume(paused).trial["restarts"] == 0


@pytest.mark.slow
def test_the_queue_and_its_commands(harness):
    harness("experiment", "create", harness.config(name="first", **HELD, **on(2)))
    harness.wait_until_held()
    harness("experiment", "create", harness.config(name="second", **HELD))
    lines = [line.split() for line in harness("queue").splitlines()]
    assert [line[:5] for line in lines[1:3]] == [[slot, "1", "first", "42", "1"] for slot in ("cpu/0", "cpu/1")]
    assert lines[-1] == ["2", "second", "42", "1", "1", "slots"]
    assert "too few for one trial, which takes 2" in harness("experiment", "set", "max-slots", 1, 1, expect=2)
    harness("experiment", "set", "priority", 2, 7)
    harness.wait_until_held(2)
    view = harness.json("queue")
    assert ([each["priority"] for each in view["running"]], view["free_slots"]) == ([7], ["cpu/1"])
