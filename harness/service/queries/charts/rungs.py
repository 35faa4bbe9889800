"""How a halving search's samples have fared at each rung."""

import math

from typing_extensions import TypedDict

from harness.config.sections.searcher import Searcher
from harness.policy.search.rungs import rank
from harness.policy.search.samples import by_sample, pooled
from harness.records import RungEntry
from harness.scheduler.searches.history import progress_of
from harness.service.queries.views import Number
from harness.store.store import Store


class RungView(TypedDict):
    """How many samples of a halving search reached one rung, and what became of them.

    Samples finish at the last rung of a bracket, so none is promoted, stopped or waiting there.
    """

    bracket: int
    position: int  # in the searcher's unit
    is_last: bool
    reached: int
    promoted: int
    stopped: int
    waiting: int
    best: Number | None
    worst_promoted: Number | None


class Rungs(TypedDict):
    unit: str
    rungs: list[RungView]


def rungs(store: Store, experiment_id: int) -> Rungs:
    with store.snapshot():
        experiment = store.experiment(experiment_id)
        searcher, progress = experiment.config.searcher, progress_of(store, experiment)
    entered: list[list[list[RungEntry]]] = [[[] for _ in bracket.rungs] for bracket in progress.brackets]
    for own in by_sample(progress.trials, searcher.repeats):
        entries = [entry for trial in own for entry in progress.counted_entries(trial)]
        for number, at_the_rung in enumerate(entered[progress.bracket_of(own[0])]):
            if arrived := [entry for entry in entries if entry.rung == number]:
                at_the_rung.append(pooled(arrived, own))
    views = [
        _view_of(index, position, position == bracket.rungs[-1], entered[index][number], searcher)
        for index, bracket in enumerate(progress.brackets if progress.method.stops_early else ())
        for number, position in enumerate(bracket.rungs)
    ]
    return Rungs(unit=searcher.unit, rungs=views)


def _view_of(bracket: int, position: int, is_last: bool, entries: list[RungEntry], searcher: Searcher) -> RungView:
    def value_of(entry: RungEntry | None) -> float | None:
        if entry is None:
            return None
        return math.nan if entry.score is None else searcher.score(entry.score)

    verdicts = [] if is_last else [entry.goes_on for entry in entries]
    return RungView(
        bracket=bracket,
        position=position,
        is_last=is_last,
        reached=len(entries),
        promoted=verdicts.count(True),
        stopped=verdicts.count(False),
        waiting=verdicts.count(None),
        best=value_of(min(entries, key=rank, default=None)),
        worst_promoted=value_of(max((entry for entry in entries if entry.goes_on), key=rank, default=None)),
    )
