"""A search's samples, best first, each with its curve and the hyperparameters that vary."""

import math
from collections.abc import Sequence
from typing import Any

from harness.config.experiment import ExperimentConfig
from harness.config.problems import dotted
from harness.config.sections.hyperparameters import ranges, value_at
from harness.protocol.log_lines import format_value
from harness.service.queries.views import ExperimentView, SampleView, TrialView

_BARS = "▁▂▃▄▅▆▇█"
_CURVE_WIDTH = 16


def leaderboard(details: ExperimentView, config: ExperimentConfig, most: int | None = None) -> list[list[Any]]:
    """Return the header and the rows, for an experiment that was queried with its metrics."""
    by_id = {trial["id"]: trial for trial in details["trials"]}
    paths = list(ranges(config.hyperparameters))
    metric = config.searcher.metric
    repeats = config.searcher.repeats
    header = ["Rank", "Trials" if repeats > 1 else "Trial", "State", "Batches", metric, "Curve", *map(dotted, paths)]
    rows: list[list[Any]] = [header]
    for place, sample in enumerate(details["samples"][:most], start=1):
        trials = [by_id[number] for number in sample["trial_ids"]]
        ids = ",".join(map(str, sorted(sample["trial_ids"])))
        states = ", ".join(dict.fromkeys(map(shown_state, trials)))
        result = mean_text(sample, repeats) if repeats > 1 else sample["mean"]
        values = [_rounded(value_at(trials[0]["hyperparameters"], path)) for path in paths]
        rows.append([place, ids, states, min(t["batches"] for t in trials), result, curve(trials[0], metric), *values])
    return rows


def mean_text(sample: SampleView, repeats: int) -> str | None:
    if sample["mean"] is None:
        return None
    spread = "" if sample["std"] is None else f" ± {sample['std']:.2g}"
    lack = f" ({sample['results']} of {repeats} seeds)" if sample["results"] < repeats else ""
    return f"{format_value(sample['mean'])}{spread}{lack}"


def shown_state(trial: TrialView) -> str:
    remark = " (diverged)" if trial["diverged"] else "" if trial["exact"] else " (not exact)"
    return trial["state"] + remark


def best_value(trial: TrialView) -> float | None:
    return trial["best_validation"]["value"] if trial["best_validation"] else None


def curve(trial: TrialView, metric: str) -> str | None:
    """Return the trial's validations as bars. A dot stands for a NaN or an infinity."""
    history = [row["metrics"].get(metric) for row in trial["metrics"]["validation"]]
    values = _thinned([value for value in history if isinstance(value, int | float)])
    finite = [value for value in values if math.isfinite(value)] or [0]
    low, span = min(finite) / 2, max(finite) / 2 - min(finite) / 2  # halves, since the span may overflow

    def bar(value: float) -> str:
        return _BARS[round((value / 2 - low) / span * 7) if span else 3] if math.isfinite(value) else "·"

    return "".join(map(bar, values)) or None


def _thinned(values: Sequence[float]) -> Sequence[float]:
    if len(values) <= _CURVE_WIDTH:
        return values
    return [values[index * (len(values) - 1) // (_CURVE_WIDTH - 1)] for index in range(_CURVE_WIDTH)]


def _rounded(value: Any) -> Any:
    return float(f"{value:.3g}") if isinstance(value, float) else value
