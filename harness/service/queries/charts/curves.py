"""Trials' metrics as curves. A long one is thinned to each stretch's least and greatest value, so no spike is lost."""

import bisect
import functools
import math
import re
from collections.abc import Sequence
from datetime import datetime
from typing import Literal, NamedTuple

from typing_extensions import TypedDict

from harness.records import ExperimentRecord, Page, TrialRecord
from harness.service.queries.metrics import groups_as_shown
from harness.service.queries.views import Listing
from harness.store.store import Store
from harness.store.summaries.span_table import NEVER
from harness.store.summaries.spans import Position, Span, thinned

XAxis = Literal["batches", "epochs", "seconds"]
_REPORTS_THAT_SMOOTHING_FEELS = 8000  # At 0.999 for each, those before have a weight of 0.03%.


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
    means: Means | None  # None if the curve has every report
    earlier: Means  # of the reports before a zoomed curve, so that its smoothing does not begin anew
    not_finite: list[float]  # the x of each stretch's first NaN or infinity


class Window(NamedTuple):
    """What a chart shows: its axis, the stretch of it, and into how many parts that may be thinned."""

    axis: XAxis = "batches"
    low: float = -math.inf
    high: float = math.inf
    parts: int = 400


def metrics_of(store: Store, trial_ids: Sequence[int], search: str, page: Page) -> Listing[Metric]:
    """Return the metrics that any of the trials has reported as numbers. The searcher's comes first.

    Only those are kept that have the search in their group or name, or one of its parts between bars.
    """
    found, ranking, wanted = set(), set(), [each.strip() for each in search.casefold().split("|")]
    for trial_id, experiment in _experiments_of(store, trial_ids).items():
        ranking.add(("validation", experiment.config.searcher.metric))
        for shown, group in groups_as_shown(store, trial_id, experiment.secrets).items():
            names = {name for span in _whole_curve(store, trial_id, group) for name in span.extents}
            found |= {(shown, experiment.secrets.hide(name)) for name in names}
    kept = [each for each in found if any(part in "/".join(each).casefold() for part in wanted)]
    kept.sort(key=lambda each: (each not in ranking, each[1] != "loss", _with_numbers_padded(each[1]), each))
    return Listing(items=[Metric(group=group, name=name) for group, name in page.of(kept)], total=len(kept))


def _with_numbers_padded(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)  # So layer 2 comes before layer 10.


def _experiments_of(store: Store, trial_ids: Sequence[int]) -> dict[int, ExperimentRecord]:
    """Return each trial's experiment. Trials share one record, so that its secrets are worked out once."""
    experiment = functools.cache(store.experiment)
    return {trial_id: experiment(store.trial(trial_id).experiment_id) for trial_id in trial_ids}


def _whole_curve(store: Store, trial_id: int, group: str) -> list[Span]:
    """Return the fewest spans that cover all of a group's reports."""
    return store.spans(trial_id, group, -NEVER, NEVER, at_least=1)


def curves(store: Store, trial_ids: Sequence[int], metrics: Sequence[Metric], window: Window) -> list[Curve]:
    """Return each trial's curve of each metric, where it has one. A curve reaches one report past the window's ends."""
    found = []
    for trial_id, experiment in _experiments_of(store, trial_ids).items():
        with store.snapshot():
            for shown, group in groups_as_shown(store, trial_id, experiment.secrets).items():
                wanted = dict.fromkeys(metric["name"] for metric in metrics if metric["group"] == shown)
                if wanted and (stretch := _stretch_in(store, store.trial(trial_id), group, window)):
                    names = {name for span in stretch.spans for name in span.extents}
                    real = {experiment.secrets.hide(name): name for name in names}
                    found += [_curve_of(trial_id, shown, name, real[name], stretch) for name in wanted if name in real]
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


class _Stretch(NamedTuple):
    """The reports of one group that a window shows, and those before them."""

    spans: list[Span]
    earlier: list[Span]
    scale: _Scale


def _stretch_in(store: Store, trial: TrialRecord, group: str, window: Window) -> _Stretch | None:
    start, last = store.position_from(trial.id, group), store.last_batch_until(trial.id, group)
    if start is None or last is None:
        return None
    scale = _Scale(store, trial, window.axis, store.position_from(trial.id, group, last))
    # Where only some reports tell their epoch, a curve over those would pass for the whole one.
    if window.axis == "epochs" and any(scale.x_of(span.first) is None for span in _whole_curve(store, trial.id, group)):
        return None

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
    spans = thinned(store.spans(trial.id, group, first, last, window.parts), window.parts)
    lead_in = store.batch_some_reports_before(trial.id, group, first, _REPORTS_THAT_SMOOTHING_FEELS)
    return _Stretch(spans, store.spans(trial.id, group, lead_in, first - 1, at_least=100), scale)


def _curve_of(trial_id: int, group: str, shown_name: str, name: str, stretch: _Stretch) -> Curve:
    extents, x_of = [span.extents[name] for span in stretch.spans if name in span.extents], stretch.scale.x_of
    extremes = [
        (x, value)
        for _, _, low, high, _ in extents
        if low and high
        for value, position in ([low] if low == high else sorted((low, high), key=lambda point: point[1][0]))
        if (x := x_of(position)) is not None
    ]
    means = _means_of(name, stretch.spans, stretch.scale)
    return Curve(
        trial_id=trial_id,
        group=group,
        name=shown_name,
        x=[x for x, _ in extremes],
        y=[value for _, value in extremes],
        means=means if any(count > 1 for count in means["count"]) else None,
        earlier=_means_of(name, stretch.earlier, stretch.scale),
        not_finite=[x for *_, point in extents if point and (x := x_of(point[1])) is not None],
    )


def _means_of(name: str, spans: list[Span], scale: _Scale) -> Means:
    means = Means(x=[], y=[], count=[])
    for span in spans:
        count, mean, low, _, _ = span.extents.get(name, (0, 0, None, None, None))
        positions = (low[1],) if low and count == 1 else (span.first, span.last)
        if count and (ends := [x for x in map(scale.x_of, positions) if x is not None]):
            means["x"].append(sum(ends) / len(ends))
            means["y"].append(mean)
            means["count"].append(count)
    return means


def epoch_at(store: Store, trial: TrialRecord, batches: int) -> float | None:
    """Return where a batch lies on the axis of epochs."""
    report = store.position_from(trial.id, "training", store.last_batch_until(trial.id, "training", batches) or 0)
    last = store.position_from(trial.id, "training", store.last_batch_until(trial.id, "training") or 0)
    return _Scale(store, trial, "epochs", last).x_of((batches, None, report[2] if report else None))
