"""Gets a trial's working folder and a script's checkpoints ready for an attempt."""

import contextlib
import importlib
import math

from harness.checkpoint.errors import CheckpointError
from harness.checkpoint.format import script_folder
from harness.errors import HarnessError, cause_of
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.events import CheckpointDropped, Ended, EventWriter
from harness.protocol.forks import Inheritance
from harness.protocol.spec import AttemptSpec
from harness.ranks import Ranks
from harness.snapshots.linked_paths import last_activity
from harness.snapshots.working_folder import WorkingFolder
from harness.text import abbreviate
from harness.training.reporting.plots import Plots
from harness.training.state import object_store


def prepare_working_folder(folder: AttemptFolder, spec: AttemptSpec) -> Ended | None:
    """Fill the working folder and check its linked paths. Return the attempt's outcome if it cannot go on."""
    if spec.snapshot is None:
        return None
    working, linked = WorkingFolder(folder.trial_folder), spec.config.runtime.linked_paths
    try:
        if spec.branch is not None and not working.is_laid_out:
            _inherit(Inheritance.in_experiment(folder.path.parents[1]), working, spec)
        working.fill(spec.snapshot, spec.code_version)
        changed = working.changed_links(linked, spec.snapshot, _idle_since(folder, spec)) if linked else []
    except OSError as error:
        return Ended("failed", f"Cannot copy the code to {working.path}: {cause_of(error)}. Free some space there.")
    importlib.invalidate_caches()  # PYTHONPATH may name folders that were not there when this process began
    if not changed:
        return None
    return Ended(
        "broken",
        f"Linked files have changed since this trial began, so it would not go on as it was: {abbreviate(changed)}. "
        f"To go on with them as they are: harness experiment continue {spec.experiment_id} --accept-changed-files",
    )


def _inherit(inheritance: Inheritance, working: WorkingFolder, spec: AttemptSpec) -> None:
    """Give a fork's trial its parent's curves, and the files that a resume of the parent would have found."""
    with contextlib.closing(Plots(spec.tensorboard)) as plots:
        for report in inheritance.reports():
            plots.add(report["kind"], report["batches"], report["metrics"])
    if spec.start is not None and spec.start.keeps_position:
        WorkingFolder(inheritance.path).copy_to(working)


def _idle_since(folder: AttemptFolder, spec: AttemptSpec) -> float:
    if spec.config.searcher.is_a_search:  # while one trial of a search waits, the others may add files
        return math.inf
    return last_activity(path for path in folder.trial_folder.glob("attempt-*") if path != folder.path)


def skip_damaged_checkpoints(folder: AttemptFolder, spec: AttemptSpec) -> Ended | None:
    """Drop a script's newest checkpoints from the spec until one is intact. Return the outcome if none is."""
    faults = {}
    for path in spec.script_checkpoints:
        try:
            fault = object_store.download(spec, path, Ranks(), lambda: None) or script_folder.fault_in(path)
        except HarnessError as error:
            return Ended("failed", str(error))
        if not fault:
            break
        faults[path] = fault
    if faults and len(faults) == len(spec.script_checkpoints):
        return Ended("broken", str(CheckpointError.for_all_damaged(faults.values())))
    for path, fault in faults.items():
        folder.note(f"Falling back to an earlier checkpoint, because {fault}.")
        EventWriter(folder.events).emit(CheckpointDropped(path.name, is_damaged=True))
    spec.model_copy(update={"script_checkpoints": spec.script_checkpoints[len(faults) :]}).write(folder.spec)
    return None
