"""An experiment's samples, best first unless another order is asked for."""

from collections.abc import Sequence
from typing import Any, Literal

from typing_extensions import TypedDict

from harness.records import ExperimentRecord, Page, TrialRecord
from harness.scheduler.searches.history import progress_of_one
from harness.service.queries import trials
from harness.service.queries.activity import batches_trained
from harness.service.queries.charts.search_space import Coordinates, Interval
from harness.service.queries.lists.sorting import sorted_by
from harness.service.queries.views import BestValidation, Number
from harness.store.store import Store
from harness.store.summaries.standings import RankedSample

SortKey = Literal["rank", "trial"] | int  # A number stands for that axis of the search space.


class TrialRow(TypedDict):
    id: int
    experiment_id: int
    state: str
    diverged: bool
    exact: bool
    batches: int
    total_batches: int | None
    best_validation: BestValidation | None


class SampleRow(TypedDict):
    rank: int
    trials: list[TrialRow]  # best first
    results: int  # how many of them have a validation
    mean: Number | None
    std: float | None
    values: list[Any]  # of the hyperparameters that vary


class Leaderboard(TypedDict):
    hyperparameters: list[str]  # those that vary
    items: list[SampleRow]
    total: int


def leaderboard(
    store: Store,
    experiment_id: int,
    page: Page,
    within: Sequence[Interval] = (),
    sort: SortKey = "rank",
    descends: bool = False,
) -> Leaderboard:
    with store.snapshot():
        experiment = store.experiment(experiment_id)
        coordinates = Coordinates(experiment)
        if within or sort != "rank" or descends:
            chosen = _chosen(store.samples_best_first(experiment_id), coordinates, within, sort, descends)
            shown, total = page.of(chosen), len(chosen)
        else:
            shown = list(enumerate(store.samples_best_first(experiment_id, page), start=page.offset + 1))
            total = store.sample_count(experiment_id)
        rows = [_sample_row(store, experiment, coordinates, rank, sample) for rank, sample in shown]
        return Leaderboard(hyperparameters=[axis["name"] for axis in coordinates.axes[:-1]], items=rows, total=total)


def _chosen(
    samples: list[RankedSample], coordinates: Coordinates, within: Sequence[Interval], sort: SortKey, descends: bool
) -> list[tuple[int, RankedSample]]:
    for axis in (*(interval.axis for interval in within), sort if isinstance(sort, int) else 0):
        coordinates.check_has(axis)

    def value_of(ranked: tuple[int, RankedSample]) -> float | None:
        rank, sample = ranked
        return coordinates.of(sample)[sort] if isinstance(sort, int) else rank if sort == "rank" else sample.trial_id

    kept = (pair for pair in enumerate(samples, start=1) if not within or coordinates.lies_within(pair[1], within))
    return sorted_by(kept, value_of, descends)


def _sample_row(
    store: Store, experiment: ExperimentRecord, coordinates: Coordinates, rank: int, sample: RankedSample
) -> SampleRow:
    result = store.recorded_sample(store.trial(sample.trial_id), experiment.config.searcher)
    return SampleRow(
        rank=rank,
        trials=[trial_row(store, experiment, trial) for trial in result.trials],
        results=len(result.values),
        mean=result.mean,
        std=result.spread,
        values=coordinates.shown_values(sample.hparams),
    )


def trial_row(store: Store, experiment: ExperimentRecord, trial: TrialRecord) -> TrialRow:
    attempts = store.attempts(trial.id)
    return TrialRow(
        id=trial.id,
        experiment_id=experiment.id,
        state=trials.state_of(store, experiment, trial, progress_of_one(store, experiment, trial)),
        diverged=trial.has_diverged,
        exact=trials.is_exact(attempts, trials.nondeterminism_of(store, experiment, attempts)),
        batches=batches_trained(store, trial),
        total_batches=trial.total_batches,
        best_validation=trials.best_of(store, experiment, trial),
    )
