"""Who gets which slots: a pure function of what each experiment holds and wants."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field

from harness.policy.slots import free_slots


@dataclass(frozen=True)
class Holder:
    """A running attempt."""

    attempt_id: int
    slots: Sequence[str]
    is_preemptible: bool = True


@dataclass(eq=False)
class Claim:
    """What one active experiment holds and wants."""

    experiment_id: int
    slots: Sequence[str]  # all that it may use
    priority: int
    served_at: float
    slots_per_trial: int
    most_trials: int  # at once
    holders: list[Holder]  # oldest first, without those that are stopping
    wanted: int  # further trials
    granted: int = 0  # of those, how many have slots now or will once others have stopped

    @property
    def trials(self) -> int:
        return len(self.holders) + self.granted

    @property
    def share(self) -> int:
        return self.trials * self.slots_per_trial

    def slots_outside(self, closed: Set[str]) -> list[str] | None:
        return free_slots(self.slots, self.slots_per_trial, closed)


@dataclass
class Allotment:
    starts: list[tuple[int, list[str]]] = field(default_factory=list)  # an experiment, and its next trial's slots
    pauses: dict[int, int | None] = field(default_factory=dict)  # an attempt, and the experiment that it yields to


def allot(claims: Sequence[Claim], taken: Set[str]) -> Allotment:
    """Decide which trials start and which pause, and update the claims. `taken` has every slot with a process."""
    result = Allotment()
    for claim in claims:
        while len(claim.holders) > claim.most_trials:
            result.pauses[claim.holders.pop().attempt_id] = None
    promised: set[str] = set()
    for priority in sorted({claim.priority for claim in claims}):
        level = [claim for claim in claims if claim.priority == priority]
        saved: set[str] = set()  # for one that needs more than it can get. Only less urgent trials may borrow them
        while level := [each for each in level if each.granted < each.wanted and each.trials < each.most_trials]:
            claim = min(level, key=lambda each: (each.share, each.served_at))
            held = {slot for each in claims for holder in each.holders for slot in holder.slots}
            closed = held | promised | saved
            slots = claim.slots_outside(closed | taken)
            if slots is None:
                slots = claim.slots_outside(closed)  # those of a trial that is stopping
            if slots is None:
                slots = _take_from_others(claim, claims, held | promised, saved, result)
            if slots is None:
                level.remove(claim)
                kept = (each for each in claims if each.priority <= priority)
                saved |= set(claim.slots).difference(*(holder.slots for each in kept for holder in each.holders))
                continue
            claim.granted += 1
            promised.update(slots)
            if taken.isdisjoint(slots):
                result.starts.append((claim.experiment_id, slots))
    return result


def _take_from_others(
    claim: Claim, claims: Sequence[Claim], closed: set[str], saved: set[str], result: Allotment
) -> list[str] | None:
    """Pause other trials, if that frees enough slots. An equal gives only its lead, so nothing is taken back."""
    shares = {each: each.share for each in claims}
    others = (each for each in claims if each is not claim and each.priority >= claim.priority)
    left = {each: [holder for holder in each.holders if holder.is_preemptible] for each in others}
    chosen: list[tuple[Claim, Holder]] = []

    def can_give(other: Claim) -> bool:
        is_ahead = shares[other] - other.slots_per_trial >= claim.share + claim.slots_per_trial
        return bool(left[other]) and (other.priority > claim.priority or is_ahead)

    while (slots := claim.slots_outside(saved | closed.difference(*(holder.slots for _, holder in chosen)))) is None:
        giver = max(filter(can_give, left), key=lambda o: (o.priority, shares[o], left[o][-1].attempt_id), default=None)
        if giver is None:
            return None
        chosen.append((giver, left[giver].pop()))
        shares[giver] -= giver.slots_per_trial
    for giver, holder in chosen:
        if not set(slots).isdisjoint(holder.slots):
            giver.holders.remove(holder)
            result.pauses[holder.attempt_id] = claim.experiment_id
    return slots
