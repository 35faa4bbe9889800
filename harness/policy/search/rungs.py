"""Who goes on at a rung."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from harness.records import RungEntry


def _rank(entry: RungEntry) -> tuple[bool, float]:
    return entry.score is None, entry.score or 0


def _rank_and_age(entry: RungEntry) -> tuple[bool, float, int]:
    return *_rank(entry), entry.id


def _age(entry: RungEntry) -> int:
    return entry.id


@dataclass
class Rung:
    """Its entries, kept sorted so that judging one does not go through the rest."""

    in_order: list[RungEntry] = field(default_factory=list)
    ranked: list[RungEntry] = field(default_factory=list)
    undecided: list[RungEntry] = field(default_factory=list)  # also ranked

    def _lists_for(self, entry: RungEntry) -> list[tuple[list[RungEntry], Callable[[RungEntry], Any]]]:
        undecided = [(self.undecided, _rank_and_age)] if entry.goes_on is None else []
        return [(self.in_order, _age), (self.ranked, _rank_and_age), *undecided]

    def add(self, entry: RungEntry) -> None:
        for entries, key in self._lists_for(entry):
            bisect.insort(entries, entry, key=key)

    def remove(self, entry: RungEntry) -> None:
        for entries, key in self._lists_for(entry):
            del entries[bisect.bisect_left(entries, key(entry), key=key)]

    def joined_by(self, entries: Iterable[RungEntry]) -> "Rung":
        joined = Rung(self.in_order.copy(), self.ranked.copy(), self.undecided.copy())
        for entry in entries:
            joined.add(entry)
        return joined


def by_stopping(rung: Rung, failures: int, divisor: Fraction) -> dict[RungEntry, bool]:
    """Each undecided entry is judged once, against those before it. It wins a tie."""

    def goes_on(entry: RungEntry) -> bool:
        count = bisect.bisect_right(rung.in_order, entry.id, key=_age)
        better = bisect.bisect_left(rung.ranked, _rank(entry), key=_rank)
        better -= sum(_rank(later) < _rank(entry) for later in rung.in_order[count:])
        return better < max(math.floor((count + failures) / divisor), 1)

    return {entry: goes_on(entry) for entry in rung.undecided}


def by_promotion(rung: Rung, failures: int, divisor: Fraction, is_full: bool) -> dict[RungEntry, bool]:
    """The best go on, and the others wait for as long as more may come. Of a full rung, at least one goes on."""
    places = max(math.floor((len(rung.ranked) + failures) / divisor), is_full)

    def goes_on(entry: RungEntry) -> bool:
        return bisect.bisect_left(rung.ranked, _rank_and_age(entry), key=_rank_and_age) < places

    judged = rung.undecided if is_full else itertools.takewhile(goes_on, rung.undecided)
    return {entry: goes_on(entry) for entry in judged}
