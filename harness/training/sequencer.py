"""Decides what a trial does next, from its counters alone, so that a resume decides the same."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from harness.protocol.spec import AttemptSpec
from harness.training.schedule import Cadence, Schedule, Setting
from trial_api._runtime import Epochs, Run, has_modes, with_inner_optimizers

_FURTHEST_LOOK = 100_000  # This bounds the look ahead, since a container of batch numbers is tested one by one.


@dataclass
class Requests:
    """Requests come from outside the loop, which acts on them at the next optimizer step."""

    pause: bool = False
    safety_checkpoint: bool = False


@dataclass(frozen=True)
class Train:
    until: int  # may return early, at an optimizer step, if there is a request


class Report:
    """Report the training metrics gathered so far."""


class Validate:
    pass


class SnapshotBeforeEnd:
    """Remember the state before the final report and validation, so that a trial continued later can undo them."""


@dataclass(frozen=True)
class Save:
    reason: str
    is_last: bool = False  # No later checkpoint is sure to follow, so it has to be written now.
    ends_the_attempt: bool = False  # Nothing at all follows.


Workload = Train | Report | Validate | SnapshotBeforeEnd | Save


class WorkloadSequencer:
    def __init__(self, spec: AttemptSpec, schedule: Schedule, run: Run, requests: Requests) -> None:
        self._searcher = spec.config.searcher
        self._schedule = schedule
        self._run = run
        self._requests = requests
        # A checkpoint from before a validation lacks the weights that an optimizer's eval mode gives it.
        switches_weights = any(map(has_modes, with_inner_optimizers(*run.optimizers)))
        self._saves_each_validation = schedule.saves_each_validation or switches_weights
        self._rungs = [Setting("A rung", rung) for rung in filter(None, map(self._searcher.as_length, spec.rungs))]
        inherited = spec.branch.validations if spec.branch else ()
        self._parents_rungs = [Setting("A rung of the parent", each) for each in inherited]
        self._dry_run = spec.dry_run
        self._validation = Cadence(schedule.validation, run)
        self._checkpointing = Cadence(schedule.checkpointing, run)
        self._cadences = [Cadence(schedule.reporting, run), self._validation, self._checkpointing]
        self.rung_batches: list[int] = []
        self.plan()
        self.is_held = False  # It is true while the searcher holds the trial at a rung.
        self._replay_until = spec.replay.until if spec.replay else spec.trunk_until
        # A restart saves just before the batch that last raised, so that mended code can go on from there.
        last_exception = spec.restart_state.last_exception
        self._raised_at = last_exception.batch if last_exception else None
        self.batches = 0
        self.reported_at = 0
        self._validated_at: int | None = None
        self.checkpointed_at = 0
        self._best: float | None = None
        self._validated: list[float] = []  # the searcher's metric at each validation, if the searcher has a patience
        self.has_plateaued = False
        self._validation_wants_checkpoint = False
        self._reports_first = self._owes_validation = False
        self.has_unsaved_work = False

    def plan(self) -> None:
        """Turn the lengths into batches. Call it again when an epoch turns out to have another length."""
        assert self._schedule.length is not None
        self.rung_batches[:] = [rung.in_batches(self._run) for rung in self._rungs]
        # The last rung ends a trial.
        self.total_batches = min([self._schedule.length.in_batches(self._run), *self.rung_batches[-1:]])
        # With `time_metric`, the first periodic validation past a rung enters it.
        self._forced_validations = [] if self._searcher.time_metric and self._validation else self.rung_batches[:-1]
        self._forced_validations += [rung.in_batches(self._run) for rung in self._parents_rungs]
        self._dry_run_stops: list[int] = []
        if self._dry_run is not None and self._dry_run.split is not None:
            self.total_batches = self._dry_run.batches  # No checkpoint is too far along to be scored.
        elif self._dry_run is not None:
            self.total_batches, step = min(self.total_batches, self._dry_run.batches), self._run.aggregation_frequency
            halfway = max(self.total_batches // 2 // step, 1) * step
            self._dry_run_stops = [halfway, halfway + step] if self._dry_run.saves else []

    def follow_saved_epochs(self, state: dict[str, Any]) -> None:
        """Take over the lengths that the epochs have had, unless the loader is now built with another."""
        if state.get("epoch_changes") and state["epoch_length"] == self._run.epochs.built_length:
            self._run.epochs = Epochs(state["epoch_length"], state["epoch_changes"])
            self.plan()

    def __iter__(self) -> Iterator[Workload]:
        if self._reports_first and self.reported_at < self.batches:
            yield Report()
        if self._owes_validation or (
            self._schedule.validates_first and not self.batches and self._validated_at is None
        ):
            yield Validate()
        while not self.is_finished and not self._pauses_here():
            if reason := self._checkpoint_reason():
                yield Save(reason)
                continue
            yield Train(until=self._next_stop())
            is_at_a_rung = self.batches in self._forced_validations
            if is_at_a_rung or any(cadence.is_due(self.batches) for cadence in self._cadences):
                yield Report()
            if is_at_a_rung or self._validation.is_due(self.batches):
                self._owes_validation = True
                yield from self._save_if_it_raised_here()
                yield Validate()
        if self.batches >= self.total_batches and self._validated_at != self.batches:
            yield from self._closing()
        if self.has_unsaved_work:
            yield self.final_save()

    def final_save(self) -> Save:
        return Save("end" if self.is_finished else "pause", is_last=True, ends_the_attempt=True)

    def _closing(self) -> Iterator[Workload]:
        """Yield the last report and validation. A periodic save that is due comes first, and needs no snapshot."""
        yield from self._save_if_it_raised_here()
        if self._saves_each_validation or not self._checkpointing.is_due(self.batches):
            yield SnapshotBeforeEnd()
        elif self.has_unsaved_work:
            yield Save("end", is_last=True)
        if self.reported_at != self.batches:
            yield Report()
        yield Validate()

    def _save_if_it_raised_here(self) -> Iterator[Workload]:
        if self._raised_at == self.batches != self.checkpointed_at:
            yield Save("failure")

    @property
    def is_finished(self) -> bool:
        return self.batches >= self.total_batches or self._stops_itself() or self.has_plateaued

    @property
    def will_save_before_end(self) -> bool:
        cadences = [self._checkpointing]
        if self._schedule.checkpoint_policy != "none":
            cadences.append(self._validation)
        total, limit = self.total_batches, min(self.total_batches, _FURTHEST_LOOK + self.batches)
        return any(cadence.first_after(self.batches, limit) < total for cadence in cadences if cadence)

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
        score = self._searcher.score(metric)
        is_best = not math.isnan(score) and (self._best is None or score < self._best)
        if is_best:
            self._best = score
        if self._searcher.patience:
            self._follow_plateau([*self._validated, metric])
        skips_checkpoint = self.checkpointed_at == self.batches and not self._saves_each_validation
        policy = "none" if skips_checkpoint else self._schedule.checkpoint_policy
        self._validation_wants_checkpoint = policy == "all" or (policy == "best" and is_best)
        self._validated_at, self._owes_validation = self.batches, False
        self.has_unsaved_work = self.has_unsaved_work or not skips_checkpoint

    def _follow_plateau(self, validated: list[float]) -> None:
        self._validated, self.has_plateaued = validated, self._searcher.has_plateaued(validated)

    def record_checkpoint(self) -> None:
        self.checkpointed_at = self.batches
        self.has_unsaved_work = self._validation_wants_checkpoint = self._requests.safety_checkpoint = False

    def state_dict(self) -> dict[str, Any]:
        state = {
            "batches": self.batches,
            "total_batches": self.total_batches,
            "epoch_length": self._run.epochs.built_length,
            "reported_at": self.reported_at,
            "validated_at": self._validated_at,
            "ranking": self._ranking(),
            "best": self._best,
            "stop_requested": self._run.stop_requested,
        }
        rare = {"owes_validation": self._owes_validation, "epoch_changes": self._run.epochs.changes}
        rare["validated"] = self._validated
        return state | {key: value for key, value in rare.items() if value}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.batches = self.checkpointed_at = state["batches"]
        self.reported_at, self._validated_at = state["reported_at"], state["validated_at"]
        ranks_alike = state["ranking"] == self._ranking()
        self._best = state["best"] if ranks_alike else None
        self._follow_plateau(self._searcher.resumed_validations(state.get("validated"), state["best"], ranks_alike))
        self._run.stop_requested, self._owes_validation = state["stop_requested"], "owes_validation" in state
        if self._stops_itself() and self.total_batches > state["total_batches"]:
            self._run.stop_requested = False  # The user has lengthened the trial, so it trains on.

    def start_at(self, batches: int) -> None:
        """Set the counters from a batch count, for a checkpoint that holds no sequencer state."""
        self.batches = self.reported_at = self.checkpointed_at = batches

    def adopt(self) -> None:
        """Take over another experiment's counters, but not its best result, whose checkpoint is not this trial's."""
        self._best = None
        self.has_unsaved_work = self.is_finished  # even with nothing to train, the experiment gets a checkpoint

    def report_before_training(self) -> None:
        """Report the restored batches by themselves, so that no average mixes two sets of hyperparameters."""
        self._reports_first = True

    def _ranking(self) -> list[object]:
        return [self._searcher.metric, self._searcher.smaller_is_better]

    def _at_optimizer_step(self) -> bool:
        return self.batches % self._run.aggregation_frequency == 0

    def _pauses_here(self) -> bool:
        if self.is_held or self.batches == self._replay_until:  # even between steps, with its gradients saved
            return True
        if self._dry_run and self._dry_run.pauses and self.batches == self._dry_run_stops[0]:
            return self.has_unsaved_work
        return self._requests.pause and (self._at_optimizer_step() or not self.has_unsaved_work)

    def _period_has_passed(self) -> bool:
        return self._checkpointing.first_after(self.checkpointed_at, self.batches + 1) <= self.batches

    def _checkpoint_reason(self) -> str | None:
        if self._validation_wants_checkpoint:  # must hold the validated weights, so it cannot wait for a step
            return "validation"
        if not (self.has_unsaved_work and self._at_optimizer_step()):
            return None
        if self._period_has_passed() or self.batches in self._dry_run_stops:
            return "period"
        if self._raised_at is not None and 0 <= self._raised_at - self.batches < self._run.aggregation_frequency:
            return "failure"
        return "safety" if self._requests.safety_checkpoint else None

    def _next_stop(self) -> int:
        step = self._run.aggregation_frequency
        planned = [self.total_batches, *self._dry_run_stops, *self._forced_validations]
        planned += [self._replay_until or 0, (self._raised_at or 0) // step * step]
        if self._period_has_passed():
            planned.append((self.batches // step + 1) * step)
        stop = min(self.batches + _FURTHEST_LOOK, *(stop for stop in planned if stop > self.batches))
        for cadence in self._cadences:
            stop = cadence.first_after(self.batches, stop)
        return stop
