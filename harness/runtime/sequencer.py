"""Decides what a trial does next, from its counters alone, so that a resume decides the same."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from harness.attempt.spec import AttemptSpec
from harness.config.length import UNITS, Length
from harness.config.section import LARGEST_COUNT
from trial_api import TrialError
from trial_api._run import Run


@dataclass
class Requests:
    """Set from outside, and acted on at the next optimizer step."""

    pause: bool = False
    safety_checkpoint: bool = False


@dataclass(frozen=True)
class Train:
    until: int  # may return early, at an optimizer step, if there is a request


class Report:
    """Report the training metrics gathered so far."""


class Validate:
    pass


class Close:
    """What follows happens only because the trial ends here, and a longer trial must be able to undo it."""


@dataclass(frozen=True)
class Checkpoint:
    reason: str
    is_last: bool = False


Workload = Train | Report | Validate | Close | Checkpoint


class WorkloadSequencer:
    def __init__(self, spec: AttemptSpec, run: Run, requests: Requests) -> None:
        self._config = config = spec.config
        rehearsal = spec.rehearsal
        self._run = run
        self._requests = requests
        length, time_metric = config.searcher.length, config.searcher.time_metric
        key = "searcher.max_time" if time_metric in UNITS else "searcher.max_length"
        self.total_batches = self._in_batches(length, key)
        self._validation_period = self._in_batches(config.min_validation_period, "min_validation_period")
        self._checkpoint_period = self._in_batches(config.min_checkpoint_period, "min_checkpoint_period")
        self._periods = [p for p in (config.scheduling_unit, self._validation_period, self._checkpoint_period) if p]
        counts_training = time_metric is None or time_metric in UNITS
        self.rung_batches = [self._in_batches(length.of(rung), key) for rung in spec.rungs if counts_training]
        # With `time_metric`, the first periodic validation past a rung enters it. The last rung is the trial's end.
        self._forced_validations = [] if time_metric and self._validation_period else self.rung_batches[:-1]
        self.is_held = False  # at a rung, by the searcher
        self._rehearsal = rehearsal
        self._rehearsal_stops: list[int] = []
        if rehearsal is not None:
            self.total_batches, step = min(self.total_batches, rehearsal.batches), run.aggregation_frequency
            halfway = max(self.total_batches // 2 // step, 1) * step
            self._rehearsal_stops = [halfway, halfway + step]
        self.batches = 0
        self.reported_at = 0
        self._validated_at: int | None = None
        self._checkpointed_at = 0
        self._best: float | None = None
        self._validation_wants_checkpoint = False
        self.has_unsaved_work = False

    def __iter__(self) -> Iterator[Workload]:
        if self._config.perform_initial_validation and self.batches == 0 and self._validated_at is None:
            yield Validate()
        while not self.is_finished and not self._pauses_here():
            if reason := self._checkpoint_reason():
                yield Checkpoint(reason)
                continue
            yield Train(until=self._next_stop())
            is_at_a_rung = self.batches in self._forced_validations
            if is_at_a_rung or any(self.batches % period == 0 for period in self._periods):
                yield Report()
            if is_at_a_rung or (self._validation_period and self.batches % self._validation_period == 0):
                yield Validate()
        if self.batches >= self.total_batches and self._validated_at != self.batches:
            yield Close()
            if self.reported_at != self.batches:
                yield Report()
            yield Validate()
        if self.has_unsaved_work:
            yield Checkpoint("end" if self.is_finished else "pause", is_last=True)

    @property
    def is_finished(self) -> bool:
        return self.batches >= self.total_batches or self._stops_itself()

    def _stops_itself(self) -> bool:
        return self._run.stop_requested and self.reported_at == self.batches

    def is_interrupted(self) -> bool:
        return (self._requests.pause or self._requests.safety_checkpoint) and self._at_optimizer_step()

    def record_batch(self) -> None:
        self.batches += 1
        self.has_unsaved_work = True

    def record_report(self) -> None:
        self.reported_at = self.batches
        self.has_unsaved_work = True

    def record_validation(self, metric: float) -> None:
        score = self._config.searcher.score(metric)
        is_best = not math.isnan(score) and (self._best is None or score < self._best)
        if is_best:
            self._best = score
        policy = self._config.checkpoint_policy
        self._validation_wants_checkpoint = policy == "all" or (policy == "best" and is_best)
        self._validated_at = self.batches
        self.has_unsaved_work = True

    def record_checkpoint(self) -> None:
        self._checkpointed_at = self.batches
        self.has_unsaved_work = self._validation_wants_checkpoint = self._requests.safety_checkpoint = False

    def state_dict(self) -> dict[str, Any]:
        return {
            "batches": self.batches,
            "total_batches": self.total_batches,
            "epoch_length": self._run.epoch_length,
            "reported_at": self.reported_at,
            "validated_at": self._validated_at,
            "ranking": self._ranking(),
            "best": self._best,
            "stop_requested": self._run.stop_requested,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.batches = self._checkpointed_at = state["batches"]
        self.reported_at, self._validated_at = state["reported_at"], state["validated_at"]
        self._best = state["best"] if state["ranking"] == self._ranking() else None
        self._run.stop_requested = state["stop_requested"]
        if self._stops_itself() and self.total_batches > state["total_batches"]:
            self._run.stop_requested = False  # it was given more batches on purpose

    def start_at(self, batches: int) -> None:
        """For a checkpoint that has no counters of ours."""
        self.batches = self.reported_at = self._checkpointed_at = batches

    def adopt(self) -> None:
        """For another experiment's counters. Its best checkpoint is none of ours."""
        self._best = None
        self.has_unsaved_work = self.is_finished  # even with nothing to train, the experiment gets a checkpoint

    def _ranking(self) -> list[object]:
        return [self._config.searcher.metric, self._config.searcher.smaller_is_better]

    def _at_optimizer_step(self) -> bool:
        return self.batches % self._run.aggregation_frequency == 0

    def _pauses_here(self) -> bool:
        if self.is_held:  # even between two optimizer steps, whose gradients are saved
            return True
        if self._rehearsal and self._rehearsal.pauses and self.batches == self._rehearsal_stops[0]:
            return self.has_unsaved_work
        return self._requests.pause and (self._at_optimizer_step() or not self.has_unsaved_work)

    def _period_has_passed(self) -> bool:
        period = self._checkpoint_period
        return period > 0 and self.batches // period > self._checkpointed_at // period

    def _checkpoint_reason(self) -> str | None:
        if self._validation_wants_checkpoint:  # must hold the validated weights, so it cannot wait for a step
            return "validation"
        if not (self.has_unsaved_work and self._at_optimizer_step()):
            return None
        if self._period_has_passed() or self.batches in self._rehearsal_stops:
            return "period"
        return "safety" if self._requests.safety_checkpoint else None

    def _next_stop(self) -> int:
        periods = [*self._periods, self._run.aggregation_frequency] if self._period_has_passed() else self._periods
        planned = self.total_batches, *self._rehearsal_stops, *self._forced_validations
        stops = [stop for stop in planned if stop > self.batches]
        return min(*stops, *((self.batches // period + 1) * period for period in periods))

    def _in_batches(self, length: Length, key: str) -> int:
        batches = length.in_batches(self._run.hparams.get("global_batch_size"), self._run.epoch_length)
        if batches is None or batches > LARGEST_COUNT:
            fault = {0: "is empty", None: "has no length"}.get(self._run.epoch_length, "is all but endless")
            raise TrialError(f"{key} is {length.epochs} epochs, but the training loader {fault}. Count batches.")
        return batches
