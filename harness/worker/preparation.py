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
    """Return the attempt's outcome if it cannot go on."""
    if spec.snapshot is None:
        return None
    working = WorkingFolder(folder.path.parent)
    try:
        working.fill(spec.snapshot)
        changed = _changed_links(working, folder, spec) if spec.config.runtime.linked_paths else []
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


def _changed_links(working: WorkingFolder, folder: AttemptFolder, spec: AttemptSpec) -> list[str]:
    assert spec.snapshot is not None
    earlier = [path for path in working.trial_folder.glob("attempt-*") if path != folder.path]
    # While one trial of a search waits, the others may add files.
    idle_since = math.inf if spec.config.searcher.is_a_search else last_activity(earlier)
    return working.changed_links(spec.config.runtime.linked_paths, spec.snapshot, idle_since)
