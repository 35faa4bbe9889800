"""A sample is one choice of hyperparameters. Its trials, one for each of `searcher.repeats`, are numbered in a row."""

import collections
import contextlib
import dataclasses
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from harness.config.sections.searcher import Searcher
from harness.records import RungEntry, State, TrialRecord


def by_sample(trials: Iterable[TrialRecord], repeats: int) -> list[list[TrialRecord]]:
    samples = collections.defaultdict(list)
    for trial in trials:
        samples[trial.number // repeats].append(trial)
    return list(samples.values())


@dataclass(frozen=True)
class SampleResult:
    trials: list[TrialRecord]  # best first
    values: list[float]  # the best validation of each trial that has one

    @property
    def mean(self) -> float | None:
        return sum(sorted(self.values)) / len(self.values) if self.values else None

    @property
    def spread(self) -> float | None:
        """The sample standard deviation over the seeds."""
        with contextlib.suppress(OverflowError):
            if len(self.values) > 1 and all(map(math.isfinite, self.values)):
                return statistics.stdev(self.values)
        return None


def rank_samples(trials: Sequence[TrialRecord], bests: Mapping[int, float], searcher: Searcher) -> list[SampleResult]:
    """Return the samples, best first, given each trial's best validation by its id."""

    def result_of(own: list[TrialRecord]) -> SampleResult:
        return SampleResult(own, [bests[trial.id] for trial in own if trial.id in bests])

    def rank(result: SampleResult) -> tuple[int, float]:
        return standing_of(result, searcher)

    samples = (sorted(own, key=lambda trial: rank(result_of([trial]))) for own in by_sample(trials, searcher.repeats))
    return sorted(map(result_of, samples), key=rank)


def standing_of(result: SampleResult, searcher: Searcher) -> tuple[int, float]:
    """Rank by the mean. Then come samples that lack a seed's result, NaN, failures, no result, and divergence."""
    if any(trial.has_diverged for trial in result.trials):
        return 5, 0
    if (mean := result.mean) is None:
        return 4, 0
    score = 0 if math.isnan(mean) else searcher.score(mean)
    if any(trial.state is State.ERROR for trial in result.trials):
        return 3, score
    return 2 if math.isnan(mean) else int(len(result.values) < searcher.repeats), score


def pooled(entries: Sequence[RungEntry], trials: Sequence[TrialRecord]) -> RungEntry:
    """Return a sample's entry at a rung: the latest of its trials', with their mean. A failed one puts it last."""
    entered = {entry.trial_id for entry in entries}
    scores = [entry.score for entry in entries if entry.score is not None]
    has_failed = any(trial.state is State.ERROR and trial.id not in entered for trial in trials)
    mean = math.nan if has_failed or len(scores) < len(entries) else sum(sorted(scores)) / len(scores)
    verdict = next((entry.goes_on for entry in entries if entry.goes_on is not None), None)
    latest = max(entries, key=lambda entry: entry.id)
    return dataclasses.replace(latest, score=None if math.isnan(mean) else mean, goes_on=verdict)
