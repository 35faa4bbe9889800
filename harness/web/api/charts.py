"""The routes that give curves, what is marked on them, and the reports behind them."""

import io
import math
from collections.abc import Iterator
from typing import Annotated

from fastapi import Query
from starlette.responses import StreamingResponse

from harness.errors import InputError
from harness.formats import exact_time, write_csv
from harness.records import ALL
from harness.service.connection import look
from harness.service.queries import metrics
from harness.service.queries.charts import curves, markers, resources
from harness.service.queries.views import Listing
from harness.web.api.routing import Id, Number, Paging, Search, router_for

router = router_for("Charts")

_REPORTS_AT_ONCE = 5000
_Trials = Annotated[list[Number], Query(max_length=100)]
_Parts = Annotated[int, Query(ge=1, le=5000, description="A longer curve keeps the extremes of so many stretches.")]
_Bound = Annotated[float | None, Query(allow_inf_nan=False, description="On the axis.")]
_Names = Annotated[tuple[str, ...], Query(max_length=50, description="Each `group` goes with the `name` in its place.")]


def _metrics_named(groups: tuple[str, ...], names: tuple[str, ...]) -> list[curves.Metric]:
    if len(groups) != len(names):
        raise InputError(f"There are {len(groups)} of `group` and {len(names)} of `name`. Give both for each metric.")
    return [curves.Metric(group=group, name=name) for group, name in zip(groups, names, strict=True)]


@router.get("/metrics")
def list_metrics(trial: _Trials, page: Paging, search: Search = "") -> Listing[curves.Metric]:
    """List the metrics that any of these trials has reported as numbers."""
    return look(curves.metrics_of, trial, search, page)


@router.get("/curves")
def get_curves(
    trial: _Trials,
    group: _Names,
    name: _Names,
    axis: curves.XAxis = "batches",
    low: _Bound = None,
    high: _Bound = None,
    parts: _Parts = 400,
) -> list[curves.Curve]:
    """Give each trial's curve of each metric, thinned so that every stretch keeps its least and greatest value."""
    window = curves.Window(axis, -math.inf if low is None else low, math.inf if high is None else high, parts)
    return look(curves.curves, trial, _metrics_named(group, name), window)


@router.get("/reports.csv", response_class=StreamingResponse, responses={200: {"content": {"text/csv": {}}}})
def export_reports(trial: _Trials, group: _Names = (), name: _Names = ()) -> StreamingResponse:
    """Give every report of these metrics, or of all that are numbers, with nothing thinned."""
    known = look(curves.metrics_of, trial, "", ALL)["items"]  # It refuses an unknown trial before anything is sent.
    headers = {"Content-Disposition": "attachment"}  # The page names the file.
    return StreamingResponse(_csv_of(trial, _metrics_named(group, name) or known), 200, headers, "text/csv")


def _csv_of(trial_ids: list[int], wanted: list[curves.Metric]) -> Iterator[str]:
    place = "trial_id", "group", "batches", "epochs", "reported_at"
    names = list(dict.fromkeys(metric["name"] for metric in wanted))
    write_csv([[*place, *(f"metrics.{name}" if name in place else name for name in names)]], text := io.StringIO())
    yield text.getvalue()
    for trial_id in trial_ids:
        for group in dict.fromkeys(metric["group"] for metric in wanted):
            own, start = {metric["name"] for metric in wanted if metric["group"] == group}, -math.inf
            while reports := look(metrics.from_batch, trial_id, group, start, _REPORTS_AT_ONCE):
                rows = (
                    [trial_id, group, each["batches"], each["metrics"].get("epochs"), exact_time(each["time"])]
                    + [each["metrics"].get(name) if name in own else None for name in names]
                    for each in reports
                    if not own.isdisjoint(each["metrics"])
                )
                write_csv(rows, text := io.StringIO())
                yield text.getvalue()
                start = reports[-1]["batches"] + 1


@router.get("/trials/{trial_id}/markers")
def list_markers(trial_id: Id, page: Paging) -> Listing[markers.Marker]:
    """List its pauses, crashes, resumes and kept checkpoints, newest first."""
    return look(markers.markers, trial_id, page)


@router.get("/trials/{trial_id}/resources")
def get_resource_curves(trial_id: Id, parts: _Parts = 400) -> list[resources.ResourceCurve]:
    """Give a trial's speed, and its use of the CPU, memory and GPUs, over its wall time."""
    return look(resources.resource_curves, trial_id, parts)
