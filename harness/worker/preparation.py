"""Gets a trial's working folder ready for an attempt."""

import importlib
import math

from harness.errors import cause_of
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.events import Ended
from harness.protocol.spec import AttemptSpec
from harness.snapshots.linked_paths import last_activity
from harness.snapshots.working_folder import WorkingFolder
from harness.text import abbreviate


def prepare_working_folder(folder: AttemptFolder, spec: AttemptSpec) -> Ended | None:
    """Fill the working folder and check its linked paths. Return the attempt's outcome if it cannot go on."""
    if spec.snapshot is None:
        return None
    working, linked = WorkingFolder(folder.path.parent), spec.config.runtime.linked_paths
    try:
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


def _idle_since(folder: AttemptFolder, spec: AttemptSpec) -> float:
    if spec.config.searcher.is_a_search:  # while one trial of a search waits, the others may add files
        return math.inf
    return last_activity(path for path in folder.path.parent.glob("attempt-*") if path != folder.path)
