"""The results that trials have entered at one rung of a search."""

import bisect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from harness.records import RungEntry


def rank(entry: RungEntry) -> tuple[bool, float]:
    return entry.score is None, entry.score or 0


def rank_and_age(entry: RungEntry) -> tuple[bool, float, int]:
    return *rank(entry), entry.id


def age(entry: RungEntry) -> int:
    return entry.id


@dataclass
class Rung:
    """The entries are kept sorted, so that judging one does not go through the rest."""

    in_order: list[RungEntry] = field(default_factory=list)
    ranked: list[RungEntry] = field(default_factory=list)
    undecided: list[RungEntry] = field(default_factory=list)  # also ranked

    def _lists_for(self, entry: RungEntry) -> list[tuple[list[RungEntry], Callable[[RungEntry], Any]]]:
        undecided = [(self.undecided, rank_and_age)] if entry.goes_on is None else []
        return [(self.in_order, age), (self.ranked, rank_and_age), *undecided]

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
