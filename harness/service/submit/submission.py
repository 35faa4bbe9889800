"""Turns a config and a code folder into an experiment, or finds the existing experiment that matches them."""

import dataclasses
import secrets
import shutil
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.config.experiment import ExperimentConfig
from harness.config.loading import check_has_its_secrets
from harness.config.sections.entrypoint import title_of
from harness.errors import InputError
from harness.policy.advice import continue_with_code
from harness.policy.lifecycle import Action, allows
from harness.protocol.initial_checkpoint import InitialCheckpoint
from harness.records import BUSY, ExperimentRecord, Launch, State
from harness.scheduler.experiment_storage import checked_root, settle_folder
from harness.scheduler.searches.decisions import create_trial
from harness.service.submit.edits import Edits
from harness.service.submit.environment import launch_for
from harness.service.submit.resolve_checkpoint import resolve_initial_checkpoint
from harness.snapshots.code_archive import prepare_for_sharing
from harness.snapshots.code_folder import CodeFolder, OverBudget
from harness.snapshots.provenance import git_state, of_this_process, write_provenance
from harness.snapshots.snapshot import SnapshotFolder
from harness.store.database import timestamp
from harness.store.home import Home
from harness.store.store import Store
from harness.system.files import exists_uncached, has_appeared, sync, sync_tree
from harness.system.locks import holding, is_held
from harness.text import abbreviate, are_alike

DECIDE_THE_RESULT = ("entrypoint", "hyperparameters", "data", "searcher", "optimizations")
_SEEDS = 2**31


@dataclass(frozen=True)
class Submission:
    config: ExperimentConfig
    config_path: Path
    code: CodeFolder
    launch: Launch
    start: InitialCheckpoint | None
    storage_root: str | None


def submission_of(
    config: ExperimentConfig,
    config_path: Path,
    code_path: Path | None,
    start: InitialCheckpoint,
    includes: Sequence[Path] = (),
    in_foreground: bool = False,
) -> Submission:
    """Gather what an experiment needs, and raise InputError for whatever is wrong, before anything is stored."""
    config_path = config_path.parent.resolve() / config_path.name
    code_path = checked_code_path(code_path or config_path.parent)
    has_start = start.given is not None or config.searcher.has_source
    if not has_start and start != InitialCheckpoint():
        raise InputError("--weights-only and --trust-pickle apply to a checkpoint. Add --resume-from or --warm-start.")
    if start.keeps_position and config.searcher.is_a_search:
        kind = "a search" if config.searcher.compares_samples else f"{config.searcher.repeats} repeats"
        raise InputError(f"--resume-from continues one trial, and this is {kind}. Use --warm-start.")
    check_has_its_secrets(config)
    home = Home.open()
    launch = launch_for(config, in_foreground)
    storage = checked_root(config, config_path, launch)
    excluded = our_folders(home, storage)
    try:
        code = CodeFolder(code_path, excluded, includes, config.runtime.linked_paths)
    except OverBudget:
        if start.given is None:
            raise
        # The checkpoint to start from often lies beside the code, and it is read where it is.
        code = CodeFolder(code_path, excluded | {Path(start.given).resolve()}, includes, config.runtime.linked_paths)
    return Submission(config, config_path, code, launch, start if has_start else None, storage)


def checked_code_path(path: Path) -> Path:
    if not (path := path.resolve()).is_dir():
        raise InputError(f"The code folder {path} is not a folder. Give the one that holds the trial's module.")
    return path


def our_folders(home: Home, storage_root: str | None) -> set[Path]:
    """Return the folders that a snapshot leaves out, should they lie in the code folder."""
    return {home.root, home.experiments, *([Path(storage_root)] if storage_root else [])}


def with_resolved_start(store: Store, submission: Submission, say: Callable[[str], None]) -> Submission:
    """Return the submission with its initial checkpoint pinned to one that is known to open."""
    if submission.start is None:
        return submission
    config, launch, root = submission.config, submission.launch, submission.storage_root
    start = resolve_initial_checkpoint(store, submission.start, config, launch, root, say)
    return dataclasses.replace(submission, start=start)


def create(
    store: Store, submission: Submission, is_paused: bool = False, say: Callable[[str], None] = lambda _: None
) -> int:
    """Create the experiment, and return its id."""
    return create_resolved(store, with_resolved_start(store, submission, say), is_paused)


def create_resolved(store: Store, resolved: Submission, is_paused: bool = False) -> int:
    with holding(store.home.submission_lock):
        return _create(store, resolved, State.PAUSED if is_paused else State.ACTIVE).id


def find_or_create(
    store: Store, submission: Submission, fresh: bool, say: Callable[[str], None]
) -> tuple[ExperimentRecord, bool, list[str]]:
    """Return the experiment that `harness run` means, whether it is new (and paused), and what to tell the user.

    The initial checkpoint is resolved only for a new one, so an experiment goes on even if that is gone.
    """
    with holding(store.home.submission_lock):
        earlier = [e for e in store.experiments_from(submission.code.root) if _is_whole(store, e) and not e.fork]
        # A job that was requeued goes on with what it began, whatever has been edited since, and despite --fresh.
        launch = submission.launch
        for begun in earlier:
            is_its_own = launch.request is not None and begun.launch.request == launch.request
            if is_its_own and launch.allocation != begun.launch.allocation:
                return begun, False, []
        same = next((experiment for experiment in earlier if _is_the_same(store, experiment, submission)), None)
        if same is not None and not fresh and _can_go_on(store, same, submission):
            return same, False, []
        predecessors = [experiment for experiment in earlier if _is_predecessor(experiment, submission)]
        notices = _why_new(store, same or predecessors[0], submission) if predecessors else []
        notices += list(filter(None, (_how_to_resume(store, experiment, submission) for experiment in predecessors)))[
            :3
        ]
        return _create(store, with_resolved_start(store, submission, say), State.PAUSED), True, notices


def _create(store: Store, submission: Submission, state: State) -> ExperimentRecord:
    config = submission.config
    seed = config.reproducibility.experiment_seed
    filled_in = {
        "name": config.name or title_of(config.entrypoint),
        "reproducibility": config.reproducibility.with_seed(secrets.randbelow(_SEEDS) if seed is None else seed),
    }
    config = config.model_copy(update=filled_in)
    incoming = take_snapshot(store.home, submission.code, config)
    return record_experiment(
        store,
        incoming.path,
        submission.storage_root,
        state=state,
        config=config,
        submitted_config=submission.config,
        config_path=str(submission.config_path),
        code_path=str(submission.code.root),
        source_digest=incoming.source_digest(),
        start=submission.start,
        launch=submission.launch,
    )


def record_experiment(store: Store, incoming: Path, storage_root: str | None, **columns: Any) -> ExperimentRecord:
    """Record an experiment with its first trial, and make `incoming` its folder. Hold the submission lock for this."""
    with store.transaction():
        experiment_id = store.insert(
            ExperimentRecord, in_foreground=False, created_at=timestamp(), served_at=time.time(), **columns
        )
        settle_folder(store, store.experiment(experiment_id), columns["config"], storage_root)
        _claim(store.home.experiment(experiment_id), incoming)
        create_trial(store, store.experiment(experiment_id), number=0)
    return store.experiment(experiment_id)


def incoming_folder(home: Home) -> Path:
    """Return the empty place in which an experiment's folder is put together, under the submission lock."""
    shutil.rmtree(folder := home.experiments / "incoming", ignore_errors=True)
    return folder


def take_snapshot(home: Home, code: CodeFolder, config: ExperimentConfig) -> SnapshotFolder:
    """Copy the code to a folder that is yet to be given its place. Hold the submission lock until it has one."""
    incoming = SnapshotFolder(incoming_folder(home))
    incoming.write(code, config)
    write_provenance(incoming, of_this_process(git_state(code), config.secrets))
    prepare_for_sharing(incoming, config, code.original)
    sync_tree(incoming.path)
    return incoming


def _claim(folder: Path, incoming: Path) -> None:
    if exists_uncached(folder):
        # The folder was left by a submission that died, or is too damaged for the database to be rebuilt from it.
        folder.rename(folder.with_name(f"{folder.name}-unrecorded-{uuid.uuid4().hex[:8]}"))
    incoming.rename(folder)
    sync(folder.parent)


def _same_config(experiment: ExperimentRecord, submission: Submission) -> bool:
    """Return whether the submission matches the current config, or the original one if both train the same."""
    submitted = experiment.submitted_config
    unseeded = experiment.config.reproducibility.with_seed(submitted.reproducibility.experiment_seed)
    current = experiment.config.model_copy(update={"name": submitted.name, "reproducibility": unseeded})
    first, last, new = map(_settings, (submitted, current, submission.config))
    trains_the_same = all(are_alike(first[key], last[key]) for key in DECIDE_THE_RESULT)
    return are_alike(new, last) or (trains_the_same and are_alike(new, first))


def _settings(config: ExperimentConfig) -> dict[str, object]:
    runtime = config.runtime.model_dump(exclude={"linked_paths"})  # the files are compared, however they get there
    return config.as_dict() | {"ignored": None, "runtime": runtime}


def _is_whole(store: Store, experiment: ExperimentRecord) -> bool:
    return experiment.state is not State.DELETING and has_appeared(store.home.snapshot_of(experiment).index)


def _changed_settings(experiment: ExperimentRecord, submission: Submission) -> list[str]:
    changed = [] if _same_config(experiment, submission) else ["config"]
    old, new = (start and start.request() for start in (experiment.start, submission.start))
    return changed if old == new else [*changed, "starting checkpoint"]


def _is_the_same(store: Store, experiment: ExperimentRecord, submission: Submission) -> bool:
    return not (_changed_settings(experiment, submission) or Edits(store, experiment, submission.code).that_count())


def _is_predecessor(experiment: ExperimentRecord, submission: Submission) -> bool:
    return experiment.config_path == str(submission.config_path) or _same_config(experiment, submission)


def _can_go_on(store: Store, experiment: ExperimentRecord, submission: Submission) -> bool:
    if experiment.state in (State.CANCELED, State.STOPPING_CANCELED, State.STOPPING_KILLED):
        return False
    if experiment.state in (*BUSY, State.COMPLETED) or store.experiment_checkpoints(experiment.id):
        return True
    # The experiment has saved nothing, so start anew if a checkpoint or a file may have been added or mended.
    return submission.start is None and not Edits(store, experiment, submission.code).everything()


def _why_new(store: Store, previous: ExperimentRecord, submission: Submission) -> list[str]:
    changed = _changed_settings(previous, submission)
    if files := Edits(store, previous, submission.code).that_count():
        changed.append(f"source ({abbreviate(files)})")
    notice = f"The {' and '.join(changed)} changed since experiment {previous.id}, so this is a new one."
    return [notice] if changed else []


def _how_to_resume(store: Store, old: ExperimentRecord, submission: Submission) -> str | None:
    if old.state is State.ACTIVE and (not old.in_foreground or is_held(store.home.followers_lock(old.id))):
        return f"Experiment {old.id} is still running. To stop it: harness experiment pause {old.id}"
    saved = [checkpoint.batches for checkpoint in store.experiment_checkpoints(old.id)]
    is_paused = allows(old, Action.ACTIVATE)
    has_failed_trials = any(trial.has_failed for trial in store.trials(old.id))
    if (old.state is State.COMPLETED and not has_failed_trials) or not (saved or is_paused):
        return None
    command = f"harness experiment {'activate' if is_paused else 'continue'} {old.id}"
    where = "" if old.config.searcher.is_a_search else f" at batch {max(saved, default=0)}"
    advice = f"To resume experiment {old.id}{where}: {command}"
    if saved and Edits(store, old, submission.code).that_count():
        advice += f"\nTo resume it with your edits: {continue_with_code(old.id, str(submission.code.root))}"
    return advice
