"""What the scheduler asks of a search method. The defaults describe a random search."""

from collections.abc import Sequence
from typing import Any, ClassVar

from harness.config.experiment import ExperimentConfig
from harness.config.sections.brackets import Bracket, brackets_of
from harness.policy.search.rungs import Rung
from harness.policy.search.sampling import sample_hyperparameters
from harness.records import RungEntry, TrialRecord


class SearchMethod:
    # Its trials are independent draws. So an invalid one is replaced, and if the first all fail alike, all would.
    draws_samples: ClassVar[bool] = True
    # It ends trials early, at rungs that follow from its length. That can then no longer be changed.
    stops_early: ClassVar[bool] = False
    # For a method that learns from results: the module whose process suggests hyperparameters from `guides_of`.
    sampler_module: ClassVar[str | None] = None
    libraries: ClassVar[tuple[str, ...]] = ()  # that must be installed

    def __init__(self, config: ExperimentConfig) -> None:
        self.config = config
        self.brackets: list[Bracket] = brackets_of(config.searcher, self.sample_count())

    def sample_count(self) -> int:
        return self.config.searcher.max_trials or 1

    def hyperparameters(self, sample: int, seed: int) -> dict[str, Any]:
        return sample_hyperparameters(self.config, seed)

    def guides_of(self, number: int, trials: Sequence[TrialRecord]) -> list[TrialRecord]:
        """Return the trials whose results decide the hyperparameters of the trial with that number."""
        return []

    def judge(self, rung: Rung, failures: int, is_full: bool) -> dict[RungEntry, bool]:
        """Return whether each entry that can be decided now goes on. No more entries will come to a full rung."""
        return dict.fromkeys(rung.undecided, True)
