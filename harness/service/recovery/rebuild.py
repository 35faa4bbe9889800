"""Adds to the database whatever the home's folders hold and it lacks, by reading the attempts' events again."""

import dataclasses
import itertools
import json
import sqlite3
import sys
from pathlib import Path
from typing import Any

from harness.checkpoint.stores.remote import is_url, parent_location
from harness.config.experiment import ExperimentConfig
from harness.config.sections.brackets import stops_once
from harness.errors import HarnessError
from harness.executors.registry import EXECUTORS
from harness.policy.lifecycle import Action
from harness.policy.search.sampling import trial_seed
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.events import Ended
from harness.protocol.spec import AttemptSpec
from harness.records import (
    BUSY,
    ENDED,
    AttemptRecord,
    CheckpointState,
    ExperimentRecord,
    Launch,
    State,
    TrialRecord,
)
from harness.scheduler import forks
from harness.scheduler.attempts.end import record_outcome
from harness.scheduler.attempts.ingest import ingest
from harness.scheduler.searches.decisions import create_trial, hyperparameters_of, parent_of
from harness.store.database import timestamp
from harness.store.home import stored_location
from harness.store.store import Store
from harness.system.files import exists_uncached, has_appeared

_MOST_TRIAL_NUMBERS = 1_000_000


def rebuild(store: Store) -> tuple[list[int], dict[Path, str]]:
    """Return the experiments that were behind, and the folders that could not be read, each with the cause."""
    restored, unreadable = [], {}
    with store.transaction():
        for number, folder in _numbered(store.home.experiments, ""):
            try:
                with store.savepoint():
                    if _rebuild_experiment(store, number, folder):
                        restored.append(number)
            except (OSError, ValueError, LookupError, TypeError, HarnessError, sqlite3.IntegrityError) as error:
                unreadable[folder] = str(error).partition("\n")[0]
        for experiment_id in restored:  # This comes last, so that a new trial cannot take a folder's id.
            if not store.trials(experiment_id):
                create_trial(store, store.experiment(experiment_id), number=0)
        store.catch_up_with_the_revision()
    return restored, unreadable


def _numbered(folder: Path, prefix: str) -> list[tuple[int, Path]]:
    names = ((entry.name.removeprefix(prefix), entry) for entry in folder.glob(f"{prefix}*"))
    return sorted((int(number), entry) for number, entry in names if number.isdecimal())


def _attempts_in(trial_folder: Path) -> list[AttemptFolder]:
    attempts = (AttemptFolder(path) for _, path in _numbered(trial_folder, "attempt-"))
    return [attempt for attempt in attempts if has_appeared(attempt.spec)]


def _rebuild_experiment(store: Store, experiment_id: int, folder: Path) -> bool:
    """Bring one experiment's records up to date with its folder, and return whether they were behind."""
    trials = {number: attempts for number, path in _numbered(folder, "trial-") if (attempts := _attempts_in(path))}
    in_database = store.find_experiment(experiment_id)
    in_file = store.read_experiment_file(experiment_id)
    # No scheduler follows an experiment that its file shows at rest, so attempts recorded as running are replayed here.
    has_rested = in_file is not None and in_file.state not in BUSY
    running = {attempt.trial_id for attempt in store.running_attempts()} if has_rested else set()
    lacking = {n: attempts for n, attempts in trials.items() if n in running or _lacks_some(store, n, attempts)}
    if in_database is not None and not lacking and (in_file is None or _records_agree(in_database, in_file)):
        return False
    if in_file is None:
        in_file = _experiment_by_its_attempts(experiment_id, folder, trials, in_database)
    # Keep the database's launch until the experiment ends, since experiment.json omits the shell's variables.
    launch = in_database.launch if in_database is not None and in_file.state not in ENDED else in_file.launch
    store.restore_experiment(dataclasses.replace(in_file, in_foreground=False, launch=launch))
    _note_remote(store, experiment_id, in_file.storage, in_file.config)
    for trial_id, attempts in lacking.items():
        _rebuild_trial(store, experiment_id, trial_id, attempts)
    _bring_to_rest(store, in_file, was_under_way=in_database is not None and in_database.state is State.ACTIVE)
    return True


def _lacks_some(store: Store, trial_id: int, attempts: list[AttemptFolder]) -> bool:
    recorded = store.attempts(trial_id)
    return len(recorded) < attempts[-1].number and not _goes_on_in_a_job(recorded, attempts)


def _goes_on_in_a_job(recorded: list[AttemptRecord], attempts: list[AttemptFolder]) -> bool:
    """Return whether a batch job made the unrecorded attempts, which the next scheduler follows in the usual way."""
    if not (recorded and recorded[-1].is_running):
        return False
    return all(map(EXECUTORS[recorded[-1].executor].has_successor, attempts[len(recorded) - 1 : -1]))


def _records_agree(in_database: ExperimentRecord, in_file: ExperimentRecord) -> bool:
    one, other = (
        (json.dumps(each.config.as_dict()), each.storage, each.state, each.is_archived)
        for each in (in_database, in_file)
    )
    return one == other


def _experiment_by_its_attempts(
    experiment_id: int, folder: Path, trials: dict[int, list[AttemptFolder]], in_database: ExperimentRecord | None
) -> ExperimentRecord:
    """Return the experiment as its newest spec describes it, since release 0.1.0 kept no file of an experiment."""
    if not trials:
        raise LookupError("it holds no attempt to tell what it was.")
    newest = max(itertools.chain(*trials.values()), key=lambda attempt: attempt.spec.stat().st_mtime)
    spec = AttemptSpec.read(newest.spec)
    if in_database is not None:
        return dataclasses.replace(in_database, config=spec.config, state=State.STOPPING_PAUSED)
    storage = stored_location(spec)
    return ExperimentRecord(
        id=experiment_id,
        state=State.STOPPING_PAUSED,
        in_foreground=False,
        config=spec.config,
        submitted_config=spec.config,
        config_path=str(folder / "code" / "config"),
        code_path=str(folder / "code"),
        source_digest="",
        storage=parent_location(storage) if is_url(storage) or Path(storage).is_absolute() else None,
        start=spec.start,
        launch=Launch(sys.executable, {}, [], cores=1),  # Activating the experiment replaces this placeholder.
        created_at=timestamp(folder.stat().st_mtime),
        ended_at=None,
        served_at=0,
        is_archived=(folder / "archived").exists(),
    )


def _note_remote(store: Store, experiment_id: int, folder: str | None, config: ExperimentConfig) -> None:
    if folder and is_url(folder) and store.remote_holding(folder) is None:
        store.set_remote(experiment_id, folder, config.checkpoint_storage.access())


def _rebuild_trial(store: Store, experiment_id: int, trial_id: int, attempts: list[AttemptFolder]) -> None:
    rungs, may_run = None, store.experiment(experiment_id).state in BUSY
    for folder in attempts:
        spec = AttemptSpec.read(folder.spec)
        recorded = store.find_attempt(trial_id, spec.attempt)
        if rungs not in (None, spec.rungs) and recorded is None:  # The trial was continued to a greater length.
            store.forget_rung_entries(trial_id)
        rungs = spec.rungs
        if recorded is None or recorded.is_running:
            _record_trial(store, experiment_id, folder, spec)
            if recorded is None:
                _record_attempt(store, folder, spec)
            _replay(store, folder, spec, may_run=may_run and folder == attempts[-1])
    for checkpoint in (*store.checkpoints(trial_id), *store.checkpoints(trial_id, CheckpointState.DAMAGED)):
        path = store.path_of(checkpoint)
        if not is_url(checkpoint.storage) and not exists_uncached(path) and path.parent.is_dir():  # by retention
            store.update(checkpoint, state=CheckpointState.DELETED)


def _record_trial(store: Store, experiment_id: int, folder: AttemptFolder, spec: AttemptSpec) -> None:
    values: dict[str, Any] = spec.model_dump(include={"hparams", "threads", "restarts", "restart_state"})
    experiment, in_database = store.experiment(experiment_id), store.find_trial(spec.trial_id)
    if spec.trunk_until is not None:  # The spec has the parent's.
        values["hparams"] = hyperparameters_of(store, experiment, spec.number or 0, spec.seed)
    if in_database is not None and in_database.experiment_id == experiment_id:
        store.reopen(in_database, **values)
        return
    lineage = {"seed": spec.seed, "parent_id": parent_of(store, spec.start)}
    if experiment.fork:
        lineage |= forks.columns_of_a_trial(store, experiment.fork)
    store.insert(
        TrialRecord,
        id=spec.trial_id,
        experiment_id=experiment_id,
        number=_number_by_its_seed(spec) if spec.number is None else spec.number,
        state=State.ACTIVE,
        created_at=timestamp(folder.spec.stat().st_mtime),
        **lineage | values,
    )
    if experiment.fork is not None:
        forks.inherit_reports(store, store.trial(spec.trial_id))


def _number_by_its_seed(spec: AttemptSpec) -> int:
    numbers = range(_MOST_TRIAL_NUMBERS if spec.config.searcher.is_a_search else 0)
    return next((number for number in numbers if trial_seed(spec.config, number) == spec.seed), 0)


def _record_attempt(store: Store, folder: AttemptFolder, spec: AttemptSpec) -> None:
    storage, started_at = stored_location(spec), timestamp(folder.spec.stat().st_mtime)
    executor = next((name for name, kind in EXECUTORS.items() if kind.has_started(folder)), "local")
    _note_remote(store, spec.experiment_id, parent_location(storage), spec.config)
    values = {"executor": executor, "storage": storage, "started_at": started_at, "code_version": spec.code_version}
    store.add_attempt(spec.trial_id, spec.attempt, slots=[], **values)


def _replay(store: Store, folder: AttemptFolder, spec: AttemptSpec, may_run: bool) -> None:
    """Read an attempt's events again. Retention is left out, so that a rebuild never deletes anything."""
    ingest(store, store.attempts(spec.trial_id)[-1], folder, with_retention=False)
    entered, cleared = folder.read_verdict()
    cleared = max(cleared, spec.rungs_cleared)
    for entry in store.rung_entries_of([store.trial(spec.trial_id)]):
        if entry.rung < cleared:
            store.update(entry, goes_on=True)
        elif entry.rung == cleared < entered and stops_once(spec.config.searcher):  # it was judged, and did not pass
            store.update(entry, goes_on=False)
    attempt = store.attempts(spec.trial_id)[-1]
    if not (may_run and EXECUTORS[attempt.executor].may_be_running(folder)):  # A live one is adopted later.
        record_outcome(store, attempt, Ended("paused"), spec.trunk_until)
        if outcome := folder.noted_outcome():
            store.update(attempt, outcome=outcome)


def _bring_to_rest(store: Store, in_file: ExperimentRecord, was_under_way: bool) -> None:
    """Pause an active experiment unless it can go on in the background. If it has ended, end its active trials."""
    experiment, trials = store.experiment(in_file.id), store.trials(in_file.id)
    goes_on = was_under_way and not in_file.in_foreground
    if in_file.state is State.ACTIVE and not goes_on:
        store.transition(experiment, Action.PAUSE)
    elif in_file.state in ENDED:
        waiting = {entry.trial_id for entry in store.rung_entries(in_file.id) if not entry.goes_on}
        for trial in trials:
            if trial.state is State.ACTIVE:
                was_left_behind = in_file.state is State.COMPLETED and trial.id in waiting
                store.transition(trial, Action.COMPLETE if was_left_behind else Action.KILL, ended_at=in_file.ended_at)
