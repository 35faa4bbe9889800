import random

import pytest

from harness.policy.allotment import Claim, Holder, allot
from harness.policy.slots import free_slots

FOUR = list("abcd")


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


def test_a_trial_that_is_not_preemptible_is_passed_over():
    def holding(protected):
        holders = [Holder(ord(slot), slot, is_preemptible=slot not in protected) for slot in FOUR]
        return Claim(1, FOUR, 42, 1, 1, 4, holders, 0)

    assert outcome(holding("d"), claim(2, wanted=1, priority=1)) == ([], "c")
    assert outcome(holding("bcd"), claim(2, wanted=1, priority=1, size=2)) == ([], "")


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


@pytest.mark.parametrize(
    ("taken", "given"),
    [([], ["gpu/0/a", "gpu/0/b"]), (["gpu/0/b"], ["gpu/0/a", "gpu/1/b"]), (["gpu/0/b", "gpu/1/b"], None)],
)
def test_each_rank_gets_a_gpu_of_its_own(taken, given):
    assert free_slots(["gpu/0/a", "gpu/0/b", "gpu/1/a", "gpu/1/b"], 2, taken) == given
