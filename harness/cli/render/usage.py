"""A trial's speed and its use of resources as text."""

import datetime
from typing import Any

from harness.service.queries.views import TrialView
from harness.text import byte_size


def duration(seconds: float | None) -> str | None:
    return None if seconds is None else str(datetime.timedelta(seconds=round(min(seconds, 1e12))))


def usage_rows(trial: TrialView) -> list[tuple[str, Any]]:
    usage, speed, resources = trial["usage"], [], []
    if rate := usage["batches_per_second"]:
        speed.append(f"{_figure(rate)} batches/s over {duration(usage['seconds'])}")
    if records := usage["records_per_second"]:
        speed.append(f"{_figure(records)} records/s")
    if (wait := usage["data_wait"]) is not None:
        speed.append(f"{wait:.0%} of the time waiting for data")
    if (cores := usage["cpu_cores"]) is not None:
        resources.append(f"{cores:.1f} CPU cores, up to {byte_size(usage['peak_memory'] or 0)} of memory")
    if (busy := usage["gpu_percent"]) is not None:
        resources.append(f"GPU {busy:.0f}% busy, up to {byte_size(usage['peak_gpu_memory'] or 0)} of its memory")
    rows = {"Time left": duration(trial["seconds_left"]), "Speed": ", ".join(speed), "Use": "; ".join(resources)}
    return [(name, text) for name, text in rows.items() if text]


def _figure(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"
