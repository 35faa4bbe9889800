"""Asynchronous successive halving: at each rung, only the best share of the trials goes on."""

import bisect
import itertools
import math

from harness.config.sections.brackets import divisor_of, stops_once
from harness.policy.search.base import SearchMethod
from harness.policy.search.rungs import Rung, age, rank, rank_and_age
from harness.records import RungEntry


class SuccessiveHalving(SearchMethod):
    stops_early = True

    def judge(self, rung: Rung, failures: int, is_full: bool) -> dict[RungEntry, bool]:
        if stops_once(self.config.searcher):
            return {entry: self._beats_earlier_entries(entry, rung, failures) for entry in rung.undecided}
        return self._promote(rung, failures, is_full)

    def _places(self, entries: int) -> int:
        return math.floor(entries / divisor_of(self.config.searcher))

    def _beats_earlier_entries(self, entry: RungEntry, rung: Rung, failures: int) -> bool:
        """Judge an entry once, against those that came before it. It wins a tie."""
        count = bisect.bisect_right(rung.in_order, entry.id, key=age)
        better = bisect.bisect_left(rung.ranked, rank(entry), key=rank)
        better -= sum(rank(later) < rank(entry) for later in rung.in_order[count:])
        return better < max(self._places(count + failures), 1)

    def _promote(self, rung: Rung, failures: int, is_full: bool) -> dict[RungEntry, bool]:
        """Promote the best, and let the others wait while more may come. Of a full rung, at least one goes on."""
        places = max(self._places(len(rung.ranked) + failures), is_full)

        def goes_on(entry: RungEntry) -> bool:
            return bisect.bisect_left(rung.ranked, rank_and_age(entry), key=rank_and_age) < places

        judged = rung.undecided if is_full else itertools.takewhile(goes_on, rung.undecided)
        return {entry: goes_on(entry) for entry in judged}
