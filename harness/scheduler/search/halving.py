"""Who goes on at a rung."""

import math
from collections.abc import Sequence
from fractions import Fraction

from harness.scheduler.store.records import RungEntry


def _rank(entry: RungEntry) -> tuple[bool, float]:
    return entry.score is None, entry.score or 0


def by_stopping(entries: Sequence[RungEntry], failures: int, divisor: Fraction) -> dict[RungEntry, bool]:
    """Each undecided entry is judged once, against those before it. It wins a tie."""
    return {
        entry: sum(_rank(earlier) < _rank(entry) for earlier in entries[:index])
        < max(math.floor((index + 1 + failures) / divisor), 1)
        for index, entry in enumerate(entries)
        if entry.goes_on is None
    }


def by_promotion(
    entries: Sequence[RungEntry], failures: int, divisor: Fraction, is_full: bool
) -> dict[RungEntry, bool]:
    """The best go on, and the others wait for as long as more may come. Of a full rung, at least one goes on."""
    places = max(math.floor((len(entries) + failures) / divisor), is_full)
    ranked = enumerate(sorted(entries, key=_rank))
    return {entry: place < places for place, entry in ranked if entry.goes_on is None and (place < places or is_full)}
