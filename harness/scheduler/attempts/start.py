"""Starts a trial's next attempt."""

import os
import shutil
import time
from collections.abc import Mapping
from pathlib import Path

from harness.checkpoint.stores.remote import is_url
from harness.errors import cause_of
from harness.executors.base import Executor
from harness.policy.slots import gpus_of, threads_per_slot
from harness.protocol.events import BY_SCRIPT
from harness.protocol.faults import Fault
from harness.protocol.spec import AttemptSpec, DryRun
from harness.records import ExperimentRecord, Launch, State, TrialRecord
from harness.scheduler.forks import for_a_fork
from harness.scheduler.searches.history import progress_of_one
from harness.snapshots.code_archive import prepare_for_sharing
from harness.snapshots.provenance import read_provenance
from harness.snapshots.working_folder import WorkingFolder
from harness.store.home import stored_location
from harness.store.store import Store
from harness.system.disks import OUT_OF_SPACE
from harness.system.files import make_folder_durably


def start_attempt(
    store: Store, executors: Mapping[str, Executor], trial: TrialRecord, slots: list[str], dry_run: DryRun | None
) -> None:
    """Record the attempt and then start it, so that a scheduler which dies here leaves no unknown worker."""
    home, gpus = store.home, gpus_of(slots)
    with store.transaction():
        experiment = store.experiment(trial.experiment_id)
        trial = store.trial(trial.id)
        if experiment.state is not State.ACTIVE or trial.state is not State.ACTIVE:
            return
        store.update(experiment, served_at=time.time())
        variables = experiment.config.environment.variables(on_gpu=bool(gpus))
        # Sums depend on the number of threads, so a trial's never changes.
        threads = trial.threads or threads_per_slot(experiment.launch, variables)
        spec = _spec(store, experiment, trial, bool(gpus), threads)
        spec = for_a_fork(store, experiment, trial, spec) if experiment.fork else spec
        provenance = read_provenance(home.snapshot_of(experiment, spec.code_version))
        spec = spec.model_copy(update={"dry_run": dry_run, "git": provenance and provenance.git})
        store.update(trial, threads=threads)
        values = {"executor": experiment.launch.executor, "slots": slots, "storage": stored_location(spec)}
        store.add_attempt(trial.id, spec.attempt, code_version=spec.code_version, **values)
    folder = home.attempt(experiment.id, trial.id, spec.attempt)
    try:
        prepare_for_sharing(home.snapshot_of(experiment), experiment.config, Path(experiment.code_path).joinpath)
        shutil.rmtree(folder.path, ignore_errors=True)
        make_folder_durably(folder.path)
        spec.write(folder.spec)
        executors[experiment.launch.executor].start(
            folder, spec, experiment.launch, variables_for(experiment.launch, Path(experiment.code_path), spec), slots
        )
    except OSError as error:
        message = f"Cannot start the trial: {error.filename or folder.path}: {cause_of(error)}."
        fault = Fault("outage") if error.errno in OUT_OF_SPACE else None
        store.update(store.attempts(trial.id)[-1], outcome="broken", message=message, fault=fault)


def _spec(store: Store, experiment: ExperimentRecord, trial: TrialRecord, on_gpu: bool, threads: int) -> AttemptSpec:
    home = store.home
    snapshot = home.snapshot_of(experiment)
    storage, upload_to = home.trial(experiment.id, trial.id) / "checkpoints", None
    if experiment.storage and is_url(experiment.storage):
        storage = home.staging(experiment.id, trial.id)
        upload_to = store.remote(experiment.storage) / f"trial-{trial.id}"
    elif experiment.storage:
        storage = Path(experiment.storage, f"trial-{trial.id}")
    checkpoints, progress = store.checkpoints(trial.id), progress_of_one(store, experiment, trial)
    return AttemptSpec(
        experiment_id=experiment.id,
        trial_id=trial.id,
        attempt=len(store.attempts(trial.id)) + 1,
        config=experiment.config,
        hparams=trial.hparams,
        seed=trial.seed,
        number=trial.number,
        reseeds=experiment.config.searcher.repeats > 1,
        threads=threads,
        on_gpu=on_gpu,
        code=WorkingFolder(home.trial(experiment.id, trial.id)).path,
        snapshot=snapshot.code,
        code_archive=snapshot.archive,
        code_version=experiment.code_version,
        storage=storage,
        tensorboard=home.tensorboard(experiment.id, trial.id),
        start=experiment.start,
        checkpoints=[store.path_of(each) for each in checkpoints if each.reason != BY_SCRIPT],
        script_checkpoints=[store.path_of(each) for each in checkpoints if each.reason == BY_SCRIPT],
        rungs=progress.rungs_of(trial),
        rungs_cleared=progress.standing(trial).cleared,
        restarts=trial.restarts,
        restart_state=trial.restart_state,
        upload_to=upload_to,
        downloads={each.uuid: store.remote(store.location_of(each)) for each in checkpoints if is_url(each.storage)},
    )


def variables_for(launch: Launch, code: Path, spec: AttemptSpec) -> dict[str, str]:
    """Return the launch's variables, with PYTHONPATH leading into the trial's copy of the code folder."""
    variables = dict(launch.environment)
    if "PYTHONPATH" in variables:
        folders = [Path(folder) for folder in variables["PYTHONPATH"].split(os.pathsep)]
        in_its_copy = [spec.code / f.relative_to(code) if f.is_relative_to(code) else f for f in folders]
        variables["PYTHONPATH"] = os.pathsep.join(map(str, in_its_copy))
    return variables
