"""The table of standings: each trial's best validation, and on a sample's first trial, how that sample ranks."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from harness.config.sections.searcher import Searcher
from harness.policy.retention import best_first
from harness.policy.search.samples import SampleResult, rank_samples, standing_of
from harness.records import ALL, ExperimentRecord, Page, State, TrialRecord
from harness.store.checkpoints import CheckpointTables
from harness.store.metrics import MetricTables

_SAMPLES = "WHERE standings.experiment_id = ? AND standing NOTNULL"
_BEST_FIRST = "ORDER BY standing, score, trial_id"


class _Validation(NamedTuple):
    trial_id: int
    batches: int
    metrics: dict[str, Any]


class RankedSample(NamedTuple):
    """What sorting and filtering need of a sample."""

    trial_id: int  # of its first trial
    hparams: dict[str, Any]
    mean: float | None  # It is also None for NaN.


class StandingTable(CheckpointTables, MetricTables):
    def best_validation(self, trial_id: int, searcher: Searcher) -> tuple[float, int] | None:
        """Return the trial's best value and its batch. A checkpoint may keep one that the history has dropped."""
        return self._best_among(self.trial(trial_id), searcher)

    def ranked_samples(self, trials: Sequence[TrialRecord], searcher: Searcher) -> list[SampleResult]:
        bests = {trial.id: best[0] for trial in trials if (best := self.best_validation(trial.id, searcher))}
        return rank_samples(trials, bests, searcher)

    def recorded_best(self, trial_id: int) -> tuple[float, int] | None:
        """Return `best_validation` by the experiment's own searcher, as of the last commit."""
        row = self.execute("SELECT best FROM standings WHERE trial_id = ?", trial_id).fetchone()
        return tuple(json.loads(row[0])) if row and row[0] else None

    def recorded_sample(self, trial: TrialRecord, searcher: Searcher) -> SampleResult:
        """Return the result of the trial's sample, from the recorded bests."""
        first = trial.number - trial.number % searcher.repeats
        clauses = "WHERE experiment_id = ? AND number BETWEEN ? AND ? ORDER BY number"
        own = self.select(TrialRecord, clauses, trial.experiment_id, first, first + searcher.repeats - 1)
        bests = {each.id: best[0] for each in own if (best := self.recorded_best(each.id))}
        return rank_samples(own, bests, searcher)[0]

    def leading_sample(self, experiment: ExperimentRecord) -> SampleResult:
        """Return the sample at the top of the experiment's leaderboard."""
        (leader,) = self.samples_best_first(experiment.id, Page(limit=1))
        return self.recorded_sample(self.trial(leader.trial_id), experiment.config.searcher)

    def sample_count(self, experiment_id: int) -> int:
        return int(self.execute(f"SELECT count(*) FROM standings {_SAMPLES}", experiment_id).fetchone()[0])

    def samples_best_first(self, experiment_id: int, page: Page = ALL) -> list[RankedSample]:
        sql = f"SELECT trial_id, hparams, mean FROM standings JOIN trials ON id = trial_id {_SAMPLES} {_BEST_FIRST}"
        rows = self.execute(f"{sql} LIMIT ? OFFSET ?", experiment_id, *page.in_sql)
        return [RankedSample(trial_id, json.loads(hparams), mean) for trial_id, hparams, mean in rows]

    def _best_among(
        self, trial: TrialRecord, searcher: Searcher, batches: set[int] | None = None
    ) -> tuple[float, int] | None:
        """Return the best of the validations at those batches, or at all."""
        reports = self.metrics(trial.id, "validation") if batches is None else self.validations_at(trial.id, batches)
        records: list[Any] = [
            *reports,
            *(c for c in self.checkpoints(trial.id) if batches is None or c.batches in batches),
        ]
        if (forked_at := trial.forked_at) is not None:  # Its parent's results are not its own, unless it ends on them.
            ends_there = trial.state is State.COMPLETED and trial.batches == forked_at
            records = [each for each in records if each.batches >= (forked_at if ends_there else forked_at + 1)]
        ranked = best_first(records, searcher)
        return (ranked[0].metrics[searcher.metric], ranked[0].batches) if ranked else None

    def _best_after(self, trial: TrialRecord, searcher: Searcher, changed: set[int] | None) -> tuple[float, int] | None:
        """Return the trial's best after a change at those batches. All are read only if the old best has been lost."""
        if changed is None or (old := self.recorded_best(trial.id)) is None:
            return self._best_among(trial, searcher, changed)
        new = self._best_among(trial, searcher, changed | {old[1]})
        both = [_Validation(trial.id, best[1], {searcher.metric: best[0]}) for best in (new, old) if best]
        return new if new and best_first(both, searcher)[0] is both[0] else self._best_among(trial, searcher)

    def _renew_standings(self, changed: Mapping[int, set[int] | None]) -> None:
        """Rank trials anew, given the batches at which each one's validations have changed."""
        searchers: dict[int, Searcher] = {}
        samples = {}
        for trial in self.trials_by_id(changed):
            if trial.experiment_id not in searchers:
                searchers[trial.experiment_id] = self.experiment(trial.experiment_id).config.searcher
            searcher = searchers[trial.experiment_id]
            best = self._best_after(trial, searcher, changed[trial.id])
            sql = "INSERT OR REPLACE INTO standings (trial_id, experiment_id, best) VALUES (?, ?, ?)"
            self.execute(sql, trial.id, trial.experiment_id, best and list(best))
            samples[trial.experiment_id, trial.number // searcher.repeats] = trial, searcher
        for trial, searcher in samples.values():
            sample = self.recorded_sample(trial, searcher)
            standing, score = standing_of(sample, searcher)
            sql = "UPDATE standings SET standing = ?, score = ?, mean = ? WHERE trial_id = ?"
            self.execute(sql, standing, score, sample.mean, min(each.id for each in sample.trials))
