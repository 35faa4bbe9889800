"""Trials' metrics as curves. A long one is thinned to each stretch's least and greatest value, so no spike is lost."""

import bisect
import math
from collections.abc import Sequence
from datetime import datetime
from typing import Literal, NamedTuple

from typing_extensions import TypedDict

from harness.records import Page, TrialRecord
from harness.service.queries.views import Listing
from harness.store.store import Store
from harness.store.summaries.span_table import NEVER
from harness.store.summaries.spans import Position, Span, thinned

XAxis = Literal["batches", "epochs", "seconds"]


class Metric(TypedDict):
    group: str
    name: str


class Means(TypedDict):
    """The mean of each stretch of a curve, and how many reports it has. Smoothing starts from these."""

    x: list[float]
    y: list[float]
    count: list[int]


class Curve(TypedDict):
    trial_id: int
    group: str
    name: str
    x: list[float]
    y: list[float]
    batches: list[int]
    means: Means | None  # None if the curve has every report
    not_finite: list[float]  # the x of each stretch's first NaN or infinity


class Window(NamedTuple):
    """What a chart shows: its axis, the stretch of it, and into how many parts that may be thinned."""

    axis: XAxis = "batches"
    low: float = -math.inf
    high: float = math.inf
    parts: int = 400


def metrics_of(store: Store, trial_ids: Sequence[int], search: str, page: Page) -> Listing[Metric]:
    """Return the metrics that any of the trials has reported as numbers. The searcher's comes first."""
    found = {
        (group, name)
        for trial_id in trial_ids
        for group in store.metric_groups(store.trial(trial_id).id)
        for span in store.spans(trial_id, group, -NEVER, NEVER, at_least=1)
        for name in span.extents
        if search.casefold() in f"{group}/{name}".casefold()
    }
    ranking = {("validation", store.experiment_of(each).config.searcher.metric) for each in trial_ids}
    ordered = sorted(found, key=lambda each: (each not in ranking, each[1] != "loss", each[1], each[0]))
    return Listing(items=[Metric(group=group, name=name) for group, name in page.of(ordered)], total=len(found))


def curves(store: Store, trial_ids: Sequence[int], metrics: Sequence[Metric], window: Window) -> list[Curve]:
    """Return each trial's curve of each metric, where it has one. A curve reaches one report past the window's ends."""
    found = []
    for trial_id in trial_ids:
        with store.snapshot():
            trial = store.trial(trial_id)
            for group in dict.fromkeys(metric["group"] for metric in metrics):
                spans, scale = _spans_in(store, trial, group, window)
                names = dict.fromkeys(metric["name"] for metric in metrics if metric["group"] == group)
                found += [_curve_of(trial_id, group, name, spans, scale) for name in names]
    return [curve for curve in found if curve["x"] or curve["not_finite"]]


def start_of(store: Store, trial_id: int) -> float:
    """Return the moment from which a trial's wall time counts. A fork's first reports are older than its attempts."""
    starts = [
        datetime.fromisoformat(each.started_at).timestamp() for each in store.attempts(trial_id) if each.started_at
    ]
    firsts = filter(None, (store.position_from(trial_id, group) for group in store.metric_groups(trial_id)))
    return min([*starts, *(time for _, time, _ in firsts if time is not None)], default=0)


class _Scale:
    """Turns a report's position into its x, which is None if the report does not have one."""

    def __init__(self, store: Store, trial: TrialRecord, axis: XAxis, last: Position | None) -> None:
        self._axis = axis
        self._start = start_of(store, trial.id) if axis == "seconds" else 0
        # Most reports count only whole epochs. While all epochs are equally long, the batch tells the fraction too.
        length = trial.epoch_length
        is_even = length and last and (last[2] is None or abs(last[0] / length - last[2]) <= 1)
        self._epoch_length = length if is_even else None

    def x_of(self, position: Position) -> float | None:
        batches, time, epochs = position
        if self._axis == "seconds":
            return None if time is None else time - self._start
        if self._axis == "epochs":
            return batches / self._epoch_length if self._epoch_length else epochs
        return batches


def _spans_in(store: Store, trial: TrialRecord, group: str, window: Window) -> tuple[list[Span], _Scale]:
    start, last = store.position_from(trial.id, group), store.last_batch_until(trial.id, group)
    scale = _Scale(store, trial, window.axis, None if last is None else store.position_from(trial.id, group, last))
    if start is None or last is None:
        return [], scale

    def x_from(batches: int) -> float:
        position = store.position_from(trial.id, group, batches)
        return -math.inf if position is None or (x := scale.x_of(position)) is None else x

    first, every = start[0], range(start[0], last + 1)
    if window.low > -math.inf:
        before = start[0] + bisect.bisect_left(every, window.low, key=x_from) - 1
        first = first if (found := store.last_batch_until(trial.id, group, before)) is None else found
    if window.high < math.inf:
        after = store.position_from(trial.id, group, start[0] + bisect.bisect_right(every, window.high, key=x_from))
        last = after[0] if after else last
    return thinned(store.spans(trial.id, group, first, last, window.parts), window.parts), scale


def _curve_of(trial_id: int, group: str, name: str, spans: list[Span], scale: _Scale) -> Curve:
    means = Means(x=[], y=[], count=[])
    curve = Curve(trial_id=trial_id, group=group, name=name, x=[], y=[], batches=[], means=None, not_finite=[])
    for span in spans:
        count, mean, low, high, not_finite = span.extents.get(name, (0, 0, None, None, None))
        if not_finite and (x := scale.x_of(not_finite[1])) is not None:
            curve["not_finite"].append(x)
        extremes = {position[0]: (value, scale.x_of(position)) for value, position in filter(None, (low, high))}
        for batches, (value, x) in sorted(extremes.items()):
            if x is not None:
                curve["x"].append(x)
                curve["y"].append(value)
                curve["batches"].append(batches)
        stretch = (low[1],) if low and count == 1 else (span.first, span.last)
        if count and (ends := [x for x in map(scale.x_of, stretch) if x is not None]):
            means["x"].append(sum(ends) / len(ends))
            means["y"].append(mean)
            means["count"].append(count)
    curve["means"] = means if any(count > 1 for count in means["count"]) else None
    return curve
