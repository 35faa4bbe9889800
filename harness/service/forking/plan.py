"""Decides what a fork's config is, where it starts, and what it has to replay to reach its batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from harness.config.experiment import ExperimentConfig
from harness.config.likely_mistakes import notes_on_overrides
from harness.config.loading import check_has_its_secrets, override_config
from harness.config.sections.hyperparameters import as_constants
from harness.config.sections.length import Length
from harness.config.sections.searcher import Searcher
from harness.errors import InputError
from harness.protocol.attempt_folder import Mark
from harness.protocol.events import BY_SCRIPT
from harness.protocol.forks import Fork, TrunkStretch
from harness.protocol.spec import AttemptSpec
from harness.records import CheckpointRecord, ExperimentRecord, TrialRecord
from harness.service.continuing import check_has_patience_left
from harness.service.queries.activity import batches_trained
from harness.service.queries.health import CheckpointHealth
from harness.service.replay.plan import stretches_of
from harness.store.store import Store
from harness.text import are_alike

_OF_ONE_TRIAL = {"metric", "smaller_is_better", "max_length", "time_metric", "max_time", "patience", "min_delta"}
# These say how a trial is looked after, and have no part in what it learns.
_CARE: dict[str, Any] = {
    **dict.fromkeys(("name", "description", "labels", "notify", "slurm", "max_restarts", "preemption_timeout"), True),
    **dict.fromkeys(("checkpoint_storage", "checkpoint_policy", "min_checkpoint_period", "ignored"), True),
    "resources": {"max_slots", "priority", "preemptible", "resource_pool", "is_single_node"},
    "runtime": {"executor", "hang_timeout_seconds", "safety_checkpoint_seconds", "restart_delay_seconds", "share_gpus"},
}


@dataclass(frozen=True)
class ForkPlan:
    parent: ExperimentRecord
    config: ExperimentConfig
    fork: Fork
    checkpoint: CheckpointRecord | None  # None stands for the parent's own start
    notes: list[str]


def config_of_one_trial(config: ExperimentConfig, hparams: dict[str, object]) -> ExperimentConfig:
    """Return the config under which a single trial has these hyperparameters."""
    searcher = Searcher(name="single", **{key: value for key, value in config.searcher if key in _OF_ONE_TRIAL})
    return config.model_copy(update={"searcher": searcher, "hyperparameters": as_constants(hparams)})


def config_to_fork(parent: ExperimentRecord, trial: TrialRecord) -> ExperimentConfig:
    """Return the config of a fork that changes nothing."""
    config = config_of_one_trial(parent.config, trial.hparams)
    return config.model_copy(update={"name": f"{config.name} (fork of trial {trial.id})"})


def plan_fork(store: Store, trial_id: int, at_batch: int | None, overrides: Sequence[str]) -> ForkPlan:
    """Plan a fork at that batch, or else at the trial's newest checkpoint. It may raise InputError."""
    trial, parent = store.trial(trial_id), store.experiment_of(trial_id)
    base = config_to_fork(parent, trial)
    config = override_config(base, overrides)
    _check_config(parent.config, config)
    stretches, last = history_of(store, parent, trial)
    intact = _checkpoints_of(store, parent, trial)
    batch = _checked_batch(store, trial, stretches[0].start, at_batch, intact)
    before, now = (each.model_dump(exclude=_CARE) for each in (base, config))
    notes = notes_on_overrides(base, config)
    if is_changed := not are_alike(before, now):
        check_has_patience_left(store, trial, config, batch)
    elif batch < stretches[-1].start:
        batch = stretches[-1].start
        notes.append(f"Trial {trial_id} got its present settings at batch {batch}, so the fork follows it up to there.")
    _check_length(config, trial, batch, is_changed)
    if is_changed and config.searcher.length is None and batch == trial.total_batches:
        notes.append(f"Trial {trial_id} ends at batch {batch}, so the fork trains only if its script now runs longer.")
    checkpoint = next((each for each in intact if each.batches <= batch), None)
    trunk = _between(stretches, checkpoint.batches if checkpoint else stretches[0].start, batch)
    _check_ranks(trunk, config, trial, intact)
    fork = Fork(
        experiment_id=parent.id,
        trial_id=trial_id,
        at_batch=batch,
        checkpoint=checkpoint.uuid if checkpoint else None,
        trunk=trunk,
        seed=trial.seed,
        reseeds=last.reseeds,
        threads=trial.threads,
        skipped_batches=tuple(each for each in trial.restart_state.skipped_batches if each < batch),
        validations=_forced_validations(last),
    )
    return ForkPlan(parent, config, fork, checkpoint, notes)


def _checkpoints_of(store: Store, parent: ExperimentRecord, trial: TrialRecord) -> list[CheckpointRecord]:
    """Return the intact checkpoints on the trial's way, furthest first. That at its own fork may be a sibling's."""
    saved = [each for each in store.checkpoints(trial.id) if each.reason != BY_SCRIPT]
    if (point := store.branch_point(parent)) and point not in saved:
        saved = sorted([*saved, point], key=lambda each: -each.batches)
    return list(CheckpointHealth(store).intact(saved))


def history_of(store: Store, parent: ExperimentRecord, trial: TrialRecord) -> tuple[list[TrunkStretch], AttemptSpec]:
    """Return the stretches of the trial's whole training, with those of its own trunk, and its latest spec."""
    if any(store.folder_of(attempt).was_done(Mark.TRAINS_AGAIN) for attempt in store.attempts(trial.id)):
        raise InputError(
            f"Trial {trial.id} is a script that trains more than once, and a fork has only one checkpoint to begin "
            "with. Start from one of its checkpoints with --warm-start."
        )
    recorded = stretches_of(store, parent, trial)
    stretches = list(parent.fork.trunk) if parent.fork else []
    for each in recorded:
        if (spec := each.spec).trunk_until is None:
            stretches.append(
                TrunkStretch(start=each.start, config=spec.config, hparams=spec.hparams, code_version=spec.code_version)
            )
    return stretches, recorded[-1].spec


def _between(stretches: list[TrunkStretch], start: int, end: int) -> list[TrunkStretch]:
    ends = [*(each.start for each in stretches[1:]), end]
    kept = (each for each, own_end in zip(stretches, ends, strict=True) if max(each.start, start) < min(own_end, end))
    return [each.model_copy(update={"start": max(each.start, start)}) for each in kept]


def _forced_validations(spec: AttemptSpec) -> list[Length]:
    searcher = spec.config.searcher
    rungs = [] if searcher.time_metric and spec.config.min_validation_period.amount else spec.rungs[:-1]
    return [*(spec.branch.validations if spec.branch else ()), *filter(None, map(searcher.as_length, rungs))]


def _check_config(before: ExperimentConfig, config: ExperimentConfig) -> None:
    check_has_its_secrets(config)
    seeds = {each.reproducibility.experiment_seed for each in (before, config)}
    # In a sweep, the experiment's seed still decides the samples.
    if config.searcher.repeats > 1 or (len(seeds) > 1 and not config.searcher.compares_samples):
        key = "searcher.repeats" if config.searcher.repeats > 1 else "reproducibility.experiment_seed"
        raise InputError(f"A fork goes on with its parent's seed, so {key} cannot apply. Create a new experiment.")
    if config.searcher.has_source:
        raise InputError("A fork starts from its parent, so it takes no searcher.source_*. Create a new experiment.")
    if config.runtime.linked_paths != before.runtime.linked_paths:
        raise InputError("runtime.linked_paths cannot change in a fork. Create a new experiment.")


def _checked_batch(
    store: Store, trial: TrialRecord, first: int, at_batch: int | None, intact: list[CheckpointRecord]
) -> int:
    reports = (report.batches for report in store.reports([trial.id], None) if report.number >= 0)
    reached = max(first, batches_trained(store, trial), *reports, *(each.batches for each in intact))
    if at_batch is None:
        return intact[0].batches if intact else reached
    if not first <= at_batch <= reached:
        is_before = at_batch < first and trial.parent_id is not None
        fix = f"Give one from {first} to {reached}{f', or fork trial {trial.parent_id}' * is_before}"
        raise InputError(
            f"--at-batch is {at_batch}, and trial {trial.id} has trained from {first} to {reached}. {fix}."
        )
    return at_batch


def _check_length(config: ExperimentConfig, trial: TrialRecord, batch: int, is_changed: bool) -> None:
    length, size = config.searcher.length, config.hyperparameters.get("global_batch_size")
    total = length and length.in_batches(size if isinstance(size, int) else None, trial.epoch_length)
    if total and total < batch:
        raise InputError(
            f"searcher.max_length is {total} batches, counted from the parent's start, and the fork is at {batch}. "
            f"For {total} more, give --config searcher.max_length.batches={batch + total}."
        )
    if total == batch and is_changed:
        raise InputError(
            f"The fork is at batch {batch}, where searcher.max_length ends it, so its changes would train nothing. "
            "Raise searcher.max_length, or give an earlier --at-batch."
        )


def _check_ranks(
    trunk: list[TrunkStretch], config: ExperimentConfig, trial: TrialRecord, intact: list[CheckpointRecord]
) -> None:
    if others := {each.config.resources.ranks for each in trunk} - {config.resources.ranks}:
        saved = ", ".join(str(each) for each in sorted({each.batches for each in intact})) or "none"
        raise InputError(
            f"Trial {trial.id} has to be replayed on {min(others)} slots up to that batch, and the fork has "
            f"{config.resources.ranks}. Keep resources.slots_per_trial, or fork at a batch that it has saved: {saved}."
        )
