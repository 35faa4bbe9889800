"""A span sums up consecutive reports. It keeps each metric's extremes, so that a thinned curve hides no spike.

These are plain tuples, since a chart reads thousands of them, and JSON gives them back as lists.
"""

import collections
import math
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from harness.policy.retention import is_a_number
from harness.protocol.events import POSITION_KEYS

Position = tuple[int, float | None, float | None]  # batches, seconds since the epoch, and epochs
Point = tuple[float, Position]
# How many finite values a metric has, their mean, the least, the greatest, and its first value that is not finite.
Extent = tuple[int, float, Point | None, Point | None, Point | None]

_value = itemgetter(0)


class Span(NamedTuple):
    first: Position
    last: Position
    extents: dict[str, Extent]


def span_of_report(batches: int, time: float | None, metrics: Mapping[str, Any]) -> Span:
    epochs = metrics.get("epochs")
    position = batches, time, float(epochs) if is_a_number(epochs) and math.isfinite(epochs) else None
    extents: dict[str, Extent] = {}
    for name, value in metrics.items():
        if name not in POSITION_KEYS and is_a_number(value):
            point = float(value), position
            extents[name] = (1, point[0], point, point, None) if math.isfinite(value) else (0, 0, None, None, point)
    return Span(position, position, extents)


def merged(spans: Sequence[Span]) -> Span:
    """Return the one span that covers these, which are in the order of their batches."""
    if len(spans) == 1:
        return spans[0]
    by_name = collections.defaultdict(list)
    for span in spans:
        for name, extent in span.extents.items():
            by_name[name].append(extent)
    return Span(spans[0].first, spans[-1].last, {name: _merged_extent(each) for name, each in by_name.items()})


def _merged_extent(extents: list[Extent]) -> Extent:
    counts, means, lows, highs, not_finite = zip(*extents, strict=True)
    count = sum(counts)
    mean = sum(each * (weight / count) for each, weight in zip(means, counts, strict=True)) if count else 0
    low, high = min(filter(None, lows), key=_value, default=None), max(filter(None, highs), key=_value, default=None)
    return count, mean, low, high, next(filter(None, not_finite), None)


def thinned(spans: Sequence[Span], buckets: int) -> list[Span]:
    """Merge the spans into that many equal stretches of batches. The first and the last stay as they are."""
    if len(spans) <= buckets + 2:
        return list(spans)
    start, width = spans[0].first[0], spans[-1].last[0] - spans[0].first[0] + 1
    stretches = collections.defaultdict(list)
    for span in spans[1:-1]:
        stretches[(span.first[0] - start) * buckets // width].append(span)
    return [spans[0], *map(merged, stretches.values()), spans[-1]]
