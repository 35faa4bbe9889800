import random

import pytest

from harness.policy.allotment import Claim, Holder, allot
from harness.service import control
from harness.service.queries import queue
from harness.service.submit.environment import Launch
from tests.scheduler.test_searches import SCORED, choices, searcher
from tests.support.layouts import on

FOUR = Launch("python", {}, list("abcd"), 4)
HELD = {"batches": 300, "data": {"hold_at": 1}, "scheduling_unit": 100}


def claim(number, holds="", wanted=0, priority=42, size=1, most=4):
    holders = [Holder(ord(holds[start]), holds[start : start + size]) for start in range(0, len(holds), size)]
    return Claim(number, FOUR, priority, number, size, most, holders, wanted)


def outcome(*claims, stopping=""):
    result = allot(claims, {*stopping, *(slot for each in claims for holder in each.holders for slot in holder.slots)})
    return [(number, "".join(slots)) for number, slots in result.starts], "".join(sorted(map(chr, result.pauses)))


def test_equals_take_turns_at_free_slots():
    assert outcome(claim(1, wanted=9), claim(2, wanted=9)) == ([(1, "a"), (2, "b"), (1, "c"), (2, "d")], "")


def test_an_equal_gives_up_slots_until_the_two_are_level():
    assert outcome(claim(1, "abcd", 9), claim(2, wanted=9)) == ([], "cd")
    assert outcome(claim(1, "ab", 9), claim(2, "c", 9), claim(3, "d", 9)) == ([], "")


def test_the_least_urgent_and_newest_yield_and_only_if_that_is_enough():
    assert outcome(claim(1, "ab", priority=50), claim(2, "cd"), claim(3, wanted=1, priority=1)) == ([], "b")
    assert outcome(claim(1, "ab", priority=0), claim(2, "cd"), claim(3, wanted=1, priority=1, size=3)) == ([], "")


def test_a_slot_that_is_being_freed_is_not_freed_twice_or_given_back():
    assert outcome(claim(1, "abc", 9), claim(2, wanted=1, priority=1), stopping="d") == ([], "")
    assert outcome(claim(1, "ab", 9), claim(2, wanted=1, priority=1, size=2), stopping="d") == ([], "")


def test_slots_are_saved_up_for_a_large_trial_and_lent_only_to_the_less_urgent():
    assert outcome(claim(1, wanted=1, size=4), claim(2, "a", 9)) == ([], "")
    assert outcome(claim(1, wanted=1, size=4), claim(2, "a"), claim(3, wanted=1, priority=50)) == ([(3, "b")], "")
    assert outcome(claim(1, wanted=1, size=4), claim(2, "a", 9), claim(3, "bcd", priority=50)) == ([], "")


@pytest.mark.parametrize("seed", range(200))
def test_any_mix_settles_without_sharing_a_slot(seed):
    chance = random.Random(seed)
    kinds = [(chance.choice([1, 42, 42, 50]), chance.choice([1, 1, 2, 3]), chance.randint(1, 4)) for _ in range(4)]
    holders, attempts, moves = {number: [] for number in range(4)}, iter(range(10**6)), []
    for step in range(40):  # one arrives at every fifth step, and no trial ever ends
        arrived = list(enumerate(kinds))[: step // 5 + 1]
        claims = [Claim(n, FOUR, p, n, size, most, list(holders[n]), most) for n, (p, size, most) in arrived]
        taken = [slot for own in holders.values() for holder in own for slot in holder.slots]
        assert len(taken) == len(set(taken))
        result = allot(claims, set(taken))
        holders = {n: [each for each in own if each.attempt_id not in result.pauses] for n, own in holders.items()}
        for number, slots in result.starts:
            holders[number].append(Holder(next(attempts), slots))
        moves.append(bool(result.starts or result.pauses))
    assert not any(moves[25:])
    assert any(holders[n] for n, kind in enumerate(kinds) if kind[0] == min(kinds)[0])


def holding(lab):
    return sorted(each["experiment_id"] for each in queue.queue(lab.store)["running"] if each["batches"])


def test_an_urgent_trial_pauses_another_which_resumes_by_itself_to_the_same_bits(lab, monkeypatch):
    monkeypatch.setenv("HARNESS_SLOTS", "1")
    lab.submit(**HELD)
    lab.until(lambda: holding(lab) == [1])
    lab.submit(resources={"priority": 1}, **HELD)
    lab.until(lambda: holding(lab) == [2])
    assert [each["experiment_id"] for each in queue.queue(lab.store)["waiting"]] == [1]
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


def test_each_trial_sees_its_own_gpu_and_its_share_of_the_cores(lab):
    lab.submit(SCORED, 1, choices(1, 2), **searcher("grid"))
    launch = lab.store.experiment(1).launch
    environment = {name: value for name, value in launch.environment.items() if name != "OMP_NUM_THREADS"}
    lab.store.update(lab.store.experiment(1), launch=Launch(launch.python, environment, ["gpu/0/5", "gpu/0/7"], 4))
    lab.finish(1)
    assert [result.journal("began") for result in lab.results(1)] == [[[1, "5", "2"]], [[2, "7", "2"]]]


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
