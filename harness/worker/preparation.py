"""Gets a trial's working folder ready for an attempt."""

import contextlib
import importlib
import math

from harness.errors import cause_of
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.events import Ended
from harness.protocol.forks import Inheritance
from harness.protocol.spec import AttemptSpec
from harness.snapshots.linked_paths import last_activity
from harness.snapshots.working_folder import WorkingFolder
from harness.text import abbreviate
from harness.training.reporting.plots import Plots


def prepare_working_folder(folder: AttemptFolder, spec: AttemptSpec) -> Ended | None:
    """Fill the working folder and check its linked paths. Return the attempt's outcome if it cannot go on."""
    if spec.snapshot is None:
        return None
    working, linked = WorkingFolder(folder.path.parent), spec.config.runtime.linked_paths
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
    return last_activity(path for path in folder.path.parent.glob("attempt-*") if path != folder.path)
