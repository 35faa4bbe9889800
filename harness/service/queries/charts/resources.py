"""A trial's speed and its use of resources over its wall time, thinned as its metrics are."""

import collections

from typing_extensions import TypedDict

from harness.service.queries.charts.curves import start_of
from harness.service.queries.usage import samples
from harness.store.store import Store
from harness.store.summaries.spans import Span, span_of_report, thinned

_MEASURES = ("batches_per_second", "data_wait", "cpu_cores", "memory", "gpu_percent", "gpu_memory")


class ResourceCurve(TypedDict):
    """One attempt's samples of one measure. The speed and the wait for data have no host."""

    measure: str
    attempt: int
    host: str | None
    x: list[float]  # in seconds
    y: list[float]


def resource_curves(store: Store, trial_id: int, parts: int) -> list[ResourceCurve]:
    found, start = samples(store, trial_id), start_of(store, trial_id)
    spans: dict[tuple[int, str | None], list[Span]] = collections.defaultdict(list)
    for number, sample in enumerate(found):
        measures = {name: sample.get(name) for name in _MEASURES}
        spans[sample["attempt"], sample["host"]].append(span_of_report(number, sample["time"] - start, measures))
    curves = []
    for (attempt, host), own in spans.items():
        thin = thinned(own, max(parts * len(own) * 2 // len(found), 1))
        for measure in _MEASURES:
            extremes = (point for span in thin if measure in span.extents for point in span.extents[measure][2:4])
            if points := sorted({(position[1] or 0, value) for value, position in filter(None, extremes)}):
                x, y = map(list, zip(*points, strict=True))
                curves.append(ResourceCurve(measure=measure, attempt=attempt, host=host, x=x, y=y))
    return curves
