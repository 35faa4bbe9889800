"""Creates a fork, with copies of all that it needs of its parent."""

import contextlib
import math
import os
import shutil
import sys
import uuid
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path

from typing_extensions import TypedDict

from harness.checkpoint.stores.remote import is_url
from harness.config.experiment import ExperimentConfig
from harness.errors import InputError
from harness.protocol.forks import Fork, Inheritance
from harness.protocol.initial_checkpoint import InitialCheckpoint
from harness.records import CheckpointState, ExperimentRecord, Launch, State
from harness.scheduler.experiment_storage import checked_root
from harness.scheduler.forks import every_rank_can_read, shares_its_storage
from harness.service.control import background_launch
from harness.service.downloads import copy_out
from harness.service.forking.plan import ForkPlan, plan_fork
from harness.service.submit.submission import incoming_folder, record_experiment
from harness.snapshots.code_archive import prepare_for_sharing
from harness.snapshots.provenance import of_this_process, read_provenance, write_provenance
from harness.snapshots.snapshot import SnapshotFolder
from harness.snapshots.working_folder import WorkingFolder
from harness.store.store import Store
from harness.system.files import clone_file, sync, sync_tree
from harness.system.locks import holding
from harness.text import abbreviate


class Forked(TypedDict):
    experiment_id: int
    parent_trial_id: int
    at_batch: int
    replays_from: int | None
    notes: list[str]


def fork(
    store: Store, trial_id: int, at_batch: int | None = None, overrides: Sequence[str] = (), is_paused: bool = False
) -> Forked:
    plan = plan_fork(store, trial_id, at_batch, overrides)
    parent, config, branch = plan.parent, plan.config, plan.fork
    launch = background_launch(parent, config)
    root = checked_root(config, Path(parent.config_path), launch)
    place = Path(root) if root and every_rank_can_read(root, config) else store.home.experiments
    with _own_start(store, plan, place) as (start, copy), holding(store.home.submission_lock):
        incoming, too_new = copy_the_parents_files(store, store, parent, branch, config, launch)
        with store.transaction():
            state = State.PAUSED if is_paused else State.ACTIVE
            created = record_fork(store, incoming, root, parent, config, launch, branch, start, state)
            if start is not None and copy is not None:
                _take_in(store, created, start, copy)
    lacks = f"The fork lacks what trial {trial_id} wrote after that batch: {abbreviate(too_new)}."
    return Forked(
        experiment_id=created.id,
        parent_trial_id=trial_id,
        at_batch=branch.at_batch,
        replays_from=branch.trunk[0].start if branch.trunk else None,
        notes=[*plan.notes, lacks] if too_new else plan.notes,
    )


def record_fork(
    store: Store,
    incoming: Path,
    storage_root: str | None,
    parent: ExperimentRecord,
    config: ExperimentConfig,
    launch: Launch,
    branch: Fork,
    start: InitialCheckpoint | None,
    state: State = State.ACTIVE,
) -> ExperimentRecord:
    code = {key: getattr(parent, key) for key in ("config_path", "code_path", "source_digest", "code_version")}
    own = {"config": config, "submitted_config": config, "launch": launch, "fork": branch, "start": start}
    return record_experiment(store, incoming, storage_root, state=state, **code, **own)


def copy_the_parents_files(
    source: Store, target: Store, parent: ExperimentRecord, branch: Fork, config: ExperimentConfig, launch: Launch
) -> tuple[Path, list[str]]:
    """Put the new experiment's folder together: the code, and the trial's reports and files up to the fork.

    Return it, with the names of the files that the trial has written since.
    """
    incoming = incoming_folder(target.home)
    for version in range(1, parent.code_version + 1):
        code = source.home.snapshot_of(parent, version)
        prepare_for_sharing(code, parent.config, Path(parent.code_path).joinpath)
        code.copy_to(newest := SnapshotFolder.in_experiment(incoming, version))
    earlier = read_provenance(newest)
    provenance = of_this_process(earlier.git if earlier else None, config.secrets)
    if earlier is not None and launch.python != sys.executable:  # It keeps its parent's Python.
        provenance = provenance.model_copy(update={"python": earlier.python, "packages": earlier.packages})
    write_provenance(newest, provenance)
    inheritance, reports = Inheritance.in_experiment(incoming), source.reports([branch.trial_id], None)
    columns = "number", "kind", "batches", "metrics", "reported_at"
    shared = (each for each in reports if each.number >= 0 and each.batches <= branch.at_batch)
    inheritance.write_reports([{column: getattr(each, column) for column in columns} for each in shared])
    working = WorkingFolder(source.home.trial(parent.id, branch.trial_id))
    too_new = working.copy_to(WorkingFolder(inheritance.path), written_by=_time_of_passing(source, branch))
    sync_tree(incoming)
    return incoming, too_new


def _time_of_passing(store: Store, branch: Fork) -> float:
    """Return a time just after the parent was at the fork's batch. A checkpoint's is cut to whole seconds."""
    saved = store.checkpoints_of([branch.trial_id], CheckpointState)
    times = [
        datetime.fromisoformat(each.created_at).timestamp() + 1 for each in saved if each.batches >= branch.at_batch
    ]
    later = (each for each in store.reports([branch.trial_id], None) if each.batches > branch.at_batch)
    return min([*times, *(each.reported_at for each in later if each.reported_at)], default=math.inf)


@contextlib.contextmanager
def _own_start(store: Store, plan: ForkPlan, place: Path) -> Iterator[tuple[InitialCheckpoint | None, Path | None]]:
    """Yield what the fork starts from, and a copy of it if the home could delete the original."""
    start, folder = plan.parent.start, place / f"fork-{uuid.uuid4().hex[:8]}.partial"
    if plan.checkpoint is not None:
        start = InitialCheckpoint(path=store.location_of(plan.checkpoint), keeps_position=True, trust_pickle=True)
    elif start is None or not _is_the_homes(store, plan.parent, Path(start.path)):
        if start is not None and not Path(start.path).exists():
            raise _gone(plan, start)
        yield start, None
        return
    try:
        copy = folder / start.path.rpartition("/")[2]
        folder.mkdir()
        if plan.checkpoint is not None and is_url(start.path):
            copy_out(store, plan.checkpoint.uuid, copy)
        else:
            _link(Path(start.path), copy, plan, start)
        sync_tree(folder)
        yield start, copy
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _is_the_homes(store: Store, parent: ExperimentRecord, path: Path) -> bool:
    is_in_its_storage = parent.storage is not None and path.is_relative_to(parent.storage)
    return is_in_its_storage or store.home.holds(str(path)) or store.checkpoint_in_any_state(path.name) is not None


def _link(source: Path, target: Path, plan: ForkPlan, start: InitialCheckpoint) -> None:
    """Copy a checkpoint. Its files never change, so on one disk they are linked, and take no more room."""

    def link_or_copy(old: str | Path, new: str | Path) -> None:
        try:
            os.link(old, new)
        except OSError:
            clone_file(Path(old), Path(new))

    try:
        if source.is_dir():
            shutil.copytree(source, target, copy_function=link_or_copy)
        else:
            link_or_copy(source, target)
    except OSError:
        if source.exists():
            raise
    if not source.exists():  # Retention renames a checkpoint before it deletes it, so the copy may lack files.
        raise _gone(plan, start)


def _gone(plan: ForkPlan, start: InitialCheckpoint) -> InputError:
    fix = "Try again" if plan.checkpoint else "Put it back, or fork at a later batch"
    return InputError(f"The fork of trial {plan.fork.trial_id} needs {start.path}, which is gone. {fix}.")


def _take_in(store: Store, experiment: ExperimentRecord, start: InitialCheckpoint, copy: Path) -> None:
    """Move the copy into the new experiment's own folder, with which it will be deleted."""
    folder = Path(experiment.storage or "") if shares_its_storage(experiment) else store.home.experiment(experiment.id)
    (inherited := Inheritance.in_experiment(folder).path).mkdir(exist_ok=True)
    path = copy.rename(inherited / copy.name)
    sync(inherited)
    store.update(experiment, start=start.model_copy(update={"path": str(path), "url": None}))
