"""Scores a checkpoint, as an experiment that trains nothing, in a home that is thrown away."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from harness.checkpoint.format.file_names import LOOP_PART
from harness.checkpoint.format.script_folder import OUR_PART
from harness.config.experiment import ExperimentConfig
from harness.config.likely_mistakes import notes_on_overrides
from harness.config.loading import check_has_its_secrets, load_config, override_config
from harness.config.problems import KeyPath, dotted
from harness.config.sections.base import LARGEST_COUNT
from harness.config.sections.checkpoint_storage import CheckpointStorage
from harness.config.sections.hyperparameters import Const, Hyperparameter, map_leaves, value_at
from harness.config.sections.notify import Notify
from harness.errors import HarnessError, InputError
from harness.executors.local.executor import LocalExecutor
from harness.protocol.events import BY_SCRIPT, SCORES
from harness.protocol.forks import Fork
from harness.protocol.initial_checkpoint import InitialCheckpoint
from harness.protocol.spec import AttemptSpec, DryRun
from harness.records import CheckpointRecord
from harness.scheduler.loop import Scheduler
from harness.service.check.dry_run import can_be_checked
from harness.service.forking.create import copy_the_parents_files, record_fork
from harness.service.forking.plan import config_of_one_trial
from harness.service.queries.logs.reader import LogReader
from harness.service.shipping.opening import checkpoint_files, open_copy
from harness.service.submit import submission
from harness.service.submit.environment import launch_to_go_on
from harness.store.local_copy import LocalCopy
from harness.store.store import Store

_OWN_LOOP = "validates in code of its own, which cannot be run without its training"
_ABOUT_RESTARTS = re.compile(r"Attempt \d+ failed, and ")  # A score is tried once, and its error has the cause.


class Evaluation(TypedDict):
    checkpoint: str
    trial_id: int | None  # the trial of this home that saved it
    batches: int | None
    split: str
    metrics: dict[str, Any]
    notes: list[str]


@dataclass(frozen=True)
class Request:
    location: str
    config: Path | None = None  # Left out, the checkpoint has to be this home's, and its trial's config is used.
    code: Path | None = None
    overrides: Sequence[str] = ()
    split: str = "validation"
    weights_only: bool = False
    trust_pickle: bool = False


def evaluate(store: Store, request: Request, show: Callable[[str], object] = lambda _: None) -> Evaluation:
    """Return the metrics, and record nothing in the home. `show` gets the trial's log as it comes."""
    if not request.split.isidentifier():
        raise InputError(f"--split is {request.split!r}. Give a name such as validation or test.")
    with checkpoint_files(request.location) as copy, store.home.throwaway("evaluate") as home:
        record = store.checkpoint(request.location.rstrip("/").rpartition("/")[2])
        if record is not None and record.reason == BY_SCRIPT:
            raise InputError(f"A script has saved {request.location} by itself, and {_OWN_LOOP}.")
        is_trusted = request.trust_pickle or (record is not None and _is_at(store, record, request.location))
        found = _Checkpoint.open(store, copy, is_trusted, request)
        with contextlib.closing(Store(home)) as scratch:
            notes = (_with_a_config if request.config else _with_its_own_config)(store, scratch, found, request)
            metrics = _run(scratch, request.split, show)
    return Evaluation(
        checkpoint=copy.with_url(found.start.path),
        trial_id=found.record.trial_id if found.record else None,
        batches=found.batches,
        split=request.split,
        metrics=metrics,
        notes=notes,
    )


def _is_at(store: Store, record: CheckpointRecord, location: str) -> bool:
    return store.location_of(record) in (location.rstrip("/"), str(Path(location).resolve()))


@dataclass(frozen=True)
class _Checkpoint:
    start: InitialCheckpoint
    record: CheckpointRecord | None  # if this home has saved it, or the one that it is a copy of
    batches: int | None
    hparams: dict[str, Any] | None
    is_of_a_loop: bool

    @staticmethod
    def open(store: Store, copy: LocalCopy, is_trusted: bool, request: Request) -> "_Checkpoint":
        from harness.checkpoint.restore.find_latest import locate
        from harness.checkpoint.restore.opening import open_checkpoint
        from harness.checkpoint.restore.position import known_position

        # Of an attached trainer's folder only our part is read here. The rest is for the library, beside its classes.
        is_attached = (copy.path / OUR_PART).is_dir()
        saved = open_checkpoint(copy.path / OUR_PART) if is_attached else open_copy(copy, is_trusted)
        path, manifest = copy.path.resolve() if is_attached else locate(copy.path.resolve())[0], saved.manifest
        position = known_position(saved)
        return _Checkpoint(
            InitialCheckpoint(
                given=str(path),
                path=str(path),
                keeps_position=manifest is not None,
                weights_only=request.weights_only,
                trust_pickle=is_trusted,
                is_only_scored=True,
                seed=manifest.trial.seed if manifest else None,
                threads=manifest.runtime.threads if manifest else None,
            ),
            store.checkpoint_in_any_state(manifest.uuid) if manifest else None,
            position.count if position else None,
            manifest.hyperparameters if manifest else None,
            is_of_a_loop=LOOP_PART in saved.parts,
        )

    def start_for(self, config: ExperimentConfig) -> InitialCheckpoint:
        """Return an exact resume if the same kind of trial has saved it, so that a recorded validation repeats."""
        is_alike = not (self.is_of_a_loop and config.entry.trial_class) and not self.start.weights_only
        return self.start.model_copy(update={"keeps_position": self.start.keeps_position and is_alike})


def _for_scoring(config: ExperimentConfig, hparams: dict[str, Any]) -> ExperimentConfig:
    seeded = config.reproducibility.with_seed(config.reproducibility.experiment_seed or 0)  # so that a score repeats
    changes = {
        "checkpoint_storage": CheckpointStorage(),
        "max_restarts": 0,
        "notify": Notify(),
        "reproducibility": seeded,
    }
    return config_of_one_trial(config, hparams).model_copy(update=changes)


def _with_its_own_config(store: Store, scratch: Store, found: _Checkpoint, request: Request) -> list[str]:
    """Create the experiment from the config and the code under which the checkpoint was saved. Return any notes."""
    if found.record is None or (attempt := store.attempt_that_saved(found.record)) is None:
        raise InputError(
            f"No trial of this home has saved {request.location}, so it needs a config to be scored with, as in: "
            "harness evaluate CHECKPOINT const.yaml"
        )
    spec, trial = AttemptSpec.read(store.folder_of(attempt).spec), store.trial(attempt.trial_id)
    parent = dataclasses.replace(store.experiment(trial.experiment_id), code_version=spec.code_version)
    config = override_config(config_of_one_trial(spec.config, spec.hparams), request.overrides)
    config = _for_scoring(config, _fixed_hyperparameters(config, None))
    check_has_its_secrets(config)
    launch = launch_to_go_on(config, parent.launch)
    branch = Fork(
        experiment_id=parent.id,
        trial_id=trial.id,
        at_batch=found.record.batches,
        checkpoint=found.record.uuid,
        trunk=[],
        seed=spec.seed,
        reseeds=spec.reseeds,
        threads=spec.threads,
        skipped_batches=(),
        validations=[],
    )
    incoming, _ = copy_the_parents_files(store, scratch, parent, branch, config, launch)
    record_fork(scratch, incoming, None, parent, config, launch, branch, found.start_for(config))
    return notes_on_overrides(spec.config, config)


def _with_a_config(store: Store, scratch: Store, found: _Checkpoint, request: Request) -> list[str]:
    assert request.config is not None
    config = load_config(request.config, request.overrides)
    config = _for_scoring(config, _fixed_hyperparameters(config, found.hparams))
    submitted = submission.submission_of(config, request.config, request.code, found.start_for(config))
    if not can_be_checked(submitted):
        raise InputError(f"The script of {request.config} {_OWN_LOOP}. Give a trial class, or a script with a trainer.")
    submission.create_resolved(scratch, submitted)
    return []


def _fixed_hyperparameters(config: ExperimentConfig, saved: dict[str, Any] | None) -> dict[str, Any]:
    """Give each range the value that the checkpoint was trained with. One that was drawn anew could skew the score."""

    def value_of(path: KeyPath, leaf: Hyperparameter) -> Any:
        try:
            return leaf.val if isinstance(leaf, Const) else value_at(saved, path)
        except (KeyError, TypeError):
            name = dotted(("hyperparameters", *path))
            raise InputError(f"{name} is a range, and a score needs one value. Add --config {name}=VALUE.") from None

    return map_leaves(config.hyperparameters, value_of)


def _run(scratch: Store, split: str, show: Callable[[str], object]) -> dict[str, Any]:
    (experiment,) = scratch.experiments()
    (trial,), log = scratch.trials(experiment.id), LogReader(scratch, experiment.id)

    def relay_the_log() -> bool:
        for line in log.new_lines():
            if not _ABOUT_RESTARTS.search(line.text):
                show(line.text)
        return False

    with contextlib.closing(LocalExecutor()) as executor:
        how = DryRun(batches=LARGEST_COUNT, saves=False, pauses=False, split=split)
        Scheduler(scratch, executor, how).run_until_idle(must_leave=relay_the_log)
    relay_the_log()
    if not (reports := scratch.metrics(trial.id, SCORES)):
        cause = scratch.trial(trial.id).message or "The script ended without calling a trainer that could be attached."
        raise HarnessError(f"The checkpoint could not be scored. {experiment.secrets.hide_in_output(cause)}")
    return reports[-1].metrics
