"""Decides where a replay begins and ends, and which config and code were in force for each stretch of it."""

import contextlib
import re
from dataclasses import dataclass

from harness.errors import InputError
from harness.protocol.attempt_folder import Mark
from harness.protocol.events import BY_SCRIPT, Ended, Started
from harness.protocol.spec import AttemptSpec
from harness.records import CheckpointRecord, ExperimentRecord, State, TrialRecord
from harness.service.queries.activity import batches_trained
from harness.service.queries.health import CheckpointHealth
from harness.store.store import Store
from harness.text import are_alike


@dataclass(frozen=True)
class Stretch:
    """The batches from `start` on were trained with this spec. `continue` begins a new stretch."""

    start: int
    spec: AttemptSpec


@dataclass(frozen=True)
class Plan:
    experiment: ExperimentRecord
    trial: TrialRecord
    checkpoint: CheckpointRecord | None  # None stands for the trial's start
    stretches: list[Stretch]
    until: int
    failure: Ended | None  # the trial's own, if the replay should meet it
    debugs: bool
    debug_at: int | None
    rank: int


def plan_replay(store: Store, trial_id: int, to_batch: int | None, debugs: bool, rank: int | None) -> Plan:
    """Plan a replay up to that batch, or else up to the trial's failure or position. It may raise InputError."""
    trial, experiment = store.trial(trial_id), store.experiment_of(trial_id)
    if any(store.folder_of(attempt).was_done(Mark.ATTACHED) for attempt in store.attempts(trial_id)):
        raise InputError(
            f"Trial {trial.id} is a script with a loop of its own or a library's, which cannot be replayed. "
            "To debug it, run the script by itself with the same arguments."
        )
    stretches, failure = stretches_of(store, experiment, trial), _failure_of(store, trial)
    failed_at = failure.fault.batch if failure and failure.fault else None
    # Weights that a bad batch has spoiled show only at its optimizer step.
    step = experiment.config.optimizations.aggregation_frequency if trial.has_diverged else 1
    shows_by = None if failed_at is None else (failed_at // step + 1) * step
    reports = store.reports([trial_id], None)
    reached = max(batches_trained(store, trial), failed_at or 0, *(report.batches for report in reports))
    if to_batch is None:
        debug_at, until, latest = failed_at if debugs and trial.has_diverged else None, reached, reached - 1
        if failure is not None:  # A process that died left no position, but did not get to its next report.
            until = shows_by or reached + experiment.config.scheduling_unit
            latest = trial.batches
    else:
        _check_was_reached(trial, to_batch, reached, debugs)
        debug_at, until = (to_batch, to_batch + 1) if debugs else (None, to_batch)
        latest, failure = until - 1, failure if shows_by is not None and shows_by <= until else None
    saved = (each for each in store.checkpoints(trial_id) if each.reason != BY_SCRIPT and each.batches <= latest)
    checkpoint = next(iter(CheckpointHealth(store).intact(saved)), None)
    start = checkpoint.batches if checkpoint else 0
    first = max((index for index, each in enumerate(stretches) if each.start <= start), default=0)
    # A stretch that begins at the very end may hold a validation that failed under the earlier code.
    stretches = [
        stretches[first],
        *(each for each in stretches[first + 1 :] if each.start < until + (debug_at is None)),
    ]
    rank = _failed_rank(failure) if rank is None else rank
    if rank >= (ranks := stretches[-1].spec.config.resources.ranks):
        raise InputError(f"--rank is {rank}, and trial {trial_id} has {ranks}. Give one from 0 to {ranks - 1}.")
    return Plan(experiment, trial, checkpoint, stretches, until, failure, debugs, debug_at, rank)


def _check_was_reached(trial: TrialRecord, batch: int, reached: int, debugs: bool) -> None:
    """Check the number, which counts batches, or for the debugger names one by its `batch_idx`."""
    least, most = (0, min(reached, (trial.total_batches or reached + 1) - 1)) if debugs else (1, reached)
    if not least <= batch <= most:
        fix = f"Give one from {least} to {most}" if least <= most else "Leave it out"
        raise InputError(f"--to-batch is {batch}, and trial {trial.id} has trained {reached} batches. {fix}.")


def _failure_of(store: Store, trial: TrialRecord) -> Ended | None:
    last = store.attempts(trial.id)[-1]
    return Ended(last.outcome, last.message, last.fault) if trial.state is State.ERROR and last.outcome else None


def _failed_rank(failure: Ended | None) -> int:
    named = re.match(r"Rank (\d+): ", failure.message or "") if failure else None
    return int(named[1]) if named else 0


def stretches_of(store: Store, experiment: ExperimentRecord, trial: TrialRecord) -> list[Stretch]:
    """Return the settings under which the trial's attempts have trained. Raise InputError if none has."""
    stretches: list[Stretch] = []
    attempts, is_a_class = store.attempts(trial.id), not experiment.config.entry.is_a_command
    for attempt in attempts:
        folder = store.folder_of(attempt)
        start = next((event.batches for event in folder.read_events(0)[0] if isinstance(event, Started)), None)
        if start is None and attempt == attempts[-1] and trial.state is State.ERROR and (is_a_class or stretches):
            start = trial.batches  # It failed while it was being built.
        with contextlib.suppress(FileNotFoundError):  # It could not be started.
            if start is not None:
                stretches = _extended(stretches, Stretch(start, AttemptSpec.read(folder.spec)))
    if stretches:
        return stretches
    if is_a_class or not attempts:
        raise InputError(f"Trial {trial.id} has not begun to train, so there is nothing to replay. Wait until it has.")
    raise InputError(
        f"Trial {trial.id} is a command that has not trained through `Trainer.fit`, so its batches are not known. "
        "A replay needs that, or a trial class. A fork also takes a harness.Loop or an attached trainer."
    )


def _extended(stretches: list[Stretch], new: Stretch) -> list[Stretch]:
    """Add an attempt, which supersedes all that came after its start."""
    kept = [each for each in stretches if each.start < new.start]
    decisive = {"config", "hparams", "code_version"}
    if kept and are_alike(*(each.spec.model_dump(include=decisive) for each in (kept[-1], new))):
        return [*kept[:-1], Stretch(kept[-1].start, new.spec)]
    return [*kept, new]
