"""The `searcher` section. `searcher_checks` knows which keys go with which name."""

import math
import re
from collections.abc import Iterable
from typing import Annotated, Literal, Self

from pydantic import Discriminator, Field, Tag, field_validator, model_validator

from harness.config.sections.base import Count, PositiveCount, Section
from harness.config.sections.length import UNITS, Length

_RungCount = Annotated[PositiveCount, Field(le=64)]
_LengthOrCount = Annotated[
    Annotated[Length, Tag("<mapping>")] | Annotated[PositiveCount, Tag("<number>")],
    Discriminator(lambda raw: "<number>" if type(raw) in (int, float) else "<mapping>"),
]


class Searcher(Section):
    """Which trials to run, for how long, and how to rank them."""

    name: Literal["single", "random", "grid", "async_halving", "adaptive_asha", "tpe"]
    """`single` runs one trial, and the others search the hyperparameters."""
    metric: str = Field(min_length=1)
    """The validation metric that ranks trials and checkpoints."""
    smaller_is_better: bool = True
    """Left out, true, unless the metric is named like an accuracy or another score."""
    max_length: _LengthOrCount | None = None
    """How long a trial trains, unless it is stopped early. For a command, it may be a bare number or left out."""
    time_metric: str | None = Field(default=None, min_length=1)
    """What `max_time` and the rungs count: `batches`, `epochs`, `records`, or a validation metric of the trial's."""
    max_time: PositiveCount | None = None
    """How long a trial trains, in `time_metric`."""
    max_trials: PositiveCount | None = None
    """How many samples to try. Each takes `repeats` trials."""
    max_concurrent_trials: Count | None = None
    """The most trials at once: by default 16, or 4 for `tpe`. 0 means no limit, but lets `adaptive_asha` choose."""
    divisor: float | None = Field(default=None, gt=1, allow_inf_nan=False)
    """One trial in this many goes on at each rung. Left out, 4."""
    num_rungs: _RungCount | None = None
    """For `async_halving`: how many rungs, the end of training included."""
    max_rungs: _RungCount | None = None
    """For `adaptive_asha`: the most rungs of a bracket. Left out, 5."""
    mode: Literal["aggressive", "standard", "conservative"] | None = None
    """For `adaptive_asha`: how many brackets with fewer rungs run beside the deepest. Left out, `standard`."""
    bracket_rungs: list[_RungCount] | None = None
    """For `adaptive_asha`: each bracket's number of rungs, in place of `mode`."""
    stop_once: bool | None = None
    """End a trial that falls behind at a rung, instead of pausing it. The default is true if `time_metric` is set."""
    repeats: Annotated[PositiveCount, Field(le=1000)] = 1
    """How many seeds each sample of the hyperparameters is trained on. Samples rank by their mean."""
    patience: PositiveCount | None = None
    """End a trial after this many validations in a row that do not improve on its best."""
    min_delta: float = Field(default=0.0, ge=0, allow_inf_nan=False)
    """A validation has to beat the best by this much to count as an improvement for `patience`."""
    source_trial_id: PositiveCount | None = None
    """Warm-start from this trial's newest checkpoint."""
    source_checkpoint_uuid: str | None = None
    """Warm-start from this checkpoint: one of this home's, or a folder of that name in `checkpoint_storage`."""

    @property
    def length(self) -> Length | None:
        """The most that a trial trains, or None if a command decides that itself."""
        if self.max_length is None:
            return self.as_length(self.max_time or 0)
        return self.max_length if isinstance(self.max_length, Length) else Length(batches=self.max_length)

    @property
    def unit(self) -> str:
        """The unit that the searcher's rungs are counted in."""
        return self.time_metric or (self.max_length.unit if isinstance(self.max_length, Length) else "batches")

    @property
    def extent(self) -> int | None:
        """The position of the last rung, in the searcher's unit."""
        return self.max_time or (self.max_length.amount if isinstance(self.max_length, Length) else self.max_length)

    def as_length(self, amount: int) -> Length | None:
        """Return the amount as a length, or None if it is 0 or the unit is one of the trial's own metrics."""
        return Length.model_validate({self.unit: amount}) if amount and self.unit in UNITS else None

    def score(self, value: float) -> float:
        """Return the metric's value, negated if need be so that smaller is better."""
        return value if self.smaller_is_better else -value

    @property
    def missing_metric_prefix(self) -> str:
        """The start of every message about a missing metric. `SearchProgress.lacks_its_metric` matches on this text."""
        return f"searcher.metric is {self.metric!r}, but"

    def has_plateaued(self, values: Iterable[float]) -> bool:
        """Return whether a trial whose validations gave these values, in this order, is out of patience."""
        best, stale = math.inf, 0
        for score in map(self.score, values):
            best, stale = (score, 0) if score < best - self.min_delta else (best, stale + 1)
        return self.patience is not None and stale >= self.patience

    def resumed_validations(
        self, saved: list[float] | None, best_score: float | None, ranks_alike: bool
    ) -> list[float]:
        """Return the values that `has_plateaued` goes on from. If the patience is new, only the best one is known."""
        if not (self.patience and ranks_alike):
            return []
        return list(saved or ([] if best_score is None else [self.score(best_score)]))

    @property
    def plateau_message(self) -> str:
        return f"{self.metric} has not improved in {self.patience} validation{'s' * (self.patience != 1)}"

    @property
    def compares_samples(self) -> bool:
        return self.name != "single"

    @property
    def is_a_search(self) -> bool:
        """Whether there are several trials to rank, if only the repeats of one sample."""
        return self.compares_samples or self.repeats > 1

    @property
    def has_source(self) -> bool:
        return self.source_trial_id is not None or self.source_checkpoint_uuid is not None

    @model_validator(mode="after")
    def _has_one_source_at_most(self) -> Self:
        if self.source_trial_id is not None and self.source_checkpoint_uuid is not None:
            raise ValueError("source_trial_id and source_checkpoint_uuid cannot be combined. Keep one.")
        return self

    @field_validator("source_checkpoint_uuid")
    @classmethod
    def _is_a_name(cls, uuid: str | None) -> str | None:
        if uuid is not None and not re.fullmatch(r"[\w-]+", uuid):
            raise ValueError(f"expected a checkpoint's uuid, got {uuid!r}. For a path, use --warm-start.")
        return uuid

    @field_validator("max_length")
    @classmethod
    def _is_not_zero(cls, length: Length | int) -> Length | int:
        if isinstance(length, Length) and not length.amount:
            raise ValueError("must be at least 1, got 0.")
        return length
