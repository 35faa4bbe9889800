"""Where a search's samples lie among the hyperparameters that vary, for parallel coordinates and scatter plots."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from typing_extensions import TypedDict

from harness.config.problems import KeyPath, dotted
from harness.config.sections.hyperparameters import Categorical, Hyperparameter, LogRange, ranges, value_at
from harness.errors import InputError
from harness.protocol.log_lines import format_value
from harness.records import ExperimentRecord
from harness.service.queries.lists.sorting import sorted_by
from harness.store.store import Store
from harness.store.summaries.standings import RankedSample


class Axis(TypedDict):
    name: str
    scale: Literal["linear", "log", "categorical"]
    labels: list[str]  # On a categorical axis, a coordinate is an index into these.


class SamplePoint(TypedDict):
    rank: int
    trial_id: int
    coordinates: list[float | None]


class SearchSpace(TypedDict):
    """The last axis is the searcher's metric."""

    axes: list[Axis]
    points: list[SamplePoint]
    total: int


class Interval(NamedTuple):
    """A stretch of one axis, with both its ends."""

    axis: int
    low: float
    high: float


class Coordinates:
    def __init__(self, experiment: ExperimentRecord) -> None:
        self._hidden = experiment.secrets.hidden_in
        varied = ranges(experiment.config.hyperparameters)
        described = [self._axis_of(path, leaf) for path, leaf in varied.items()]
        self.paths = list(varied)
        self.axes = [
            *(a for a, _ in described),
            Axis(name=experiment.config.searcher.metric, scale="linear", labels=[]),
        ]
        self._converters = [convert for _, convert in described]

    def _axis_of(self, path: KeyPath, leaf: Hyperparameter) -> tuple[Axis, Callable[[Any], float | None]]:
        if not isinstance(leaf, Categorical):
            return Axis(name=dotted(path), scale="log" if isinstance(leaf, LogRange) else "linear", labels=[]), float
        choices = {json.dumps(value): value for value in sorted_by(leaf.vals, lambda value: value, descends=False)}
        places = {text: place for place, text in enumerate(choices)}
        labels = ["null" if value is None else format_value(self._hidden(value)) for value in choices.values()]
        return Axis(name=dotted(path), scale="categorical", labels=labels), lambda value: places.get(json.dumps(value))

    def of(self, sample: RankedSample) -> list[float | None]:
        pairs = zip(self.paths, self._converters, strict=True)
        result = sample.mean if sample.mean is not None and math.isfinite(sample.mean) else None
        return [*(convert(value_at(sample.hparams, path)) for path, convert in pairs), result]

    def shown_values(self, hparams: Mapping[str, Any]) -> list[Any]:
        return [self._hidden(value_at(hparams, path)) for path in self.paths]

    def check_has(self, axis: int) -> None:
        if not 0 <= axis < len(self.axes):
            raise InputError(f"There is no axis {axis}. This experiment's are numbered 0 to {len(self.axes) - 1}.")

    def lies_within(self, sample: RankedSample, intervals: Sequence[Interval]) -> bool:
        """Return whether it lies in one of the intervals of each axis that has any."""
        found = self.of(sample)
        met = {axis for axis, low, high in intervals if (value := found[axis]) is not None and low <= value <= high}
        return met == {interval.axis for interval in intervals}


def search_space(store: Store, experiment_id: int, most: int) -> SearchSpace:
    """Return at most that many samples, spread evenly over the ranks from the best on."""
    coordinates = Coordinates(store.experiment(experiment_id))
    samples = store.samples_best_first(experiment_id)
    places = range(0, len(samples), math.ceil(len(samples) / most))
    points = [
        SamplePoint(rank=i + 1, trial_id=samples[i].trial_id, coordinates=coordinates.of(samples[i])) for i in places
    ]
    return SearchSpace(axes=coordinates.axes, points=points, total=len(samples))
