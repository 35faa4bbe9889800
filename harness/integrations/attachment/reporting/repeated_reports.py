"""The reports that a script makes between its trainings, and makes again as a resume passes through them.

The first ones stand. By the second time, a later training may have overwritten a file that they depend on.
"""

import json
import logging
from typing import Any

from harness.integrations.attachment.stages import Stage
from harness.integrations.core.attempt_client import AttemptClient
from harness.protocol.events import NondeterminismFound
from harness.system.files import exists_uncached

_log = logging.getLogger("harness")


def is_a_repeat(client: AttemptClient, stage: Stage, group: str, values: dict[str, Any]) -> bool:
    """Return whether an earlier attempt has recorded this report. If it had other values, the trial is not exact."""
    folder, line = client.folder, json.dumps([group, values], sort_keys=True)
    record = folder.path.with_name(f"reports-before-stage-{stage.number}")
    if not stage.was_reached(folder, client.spec.checkpoints):
        if stage.number:  # Before that, the script may be one that trains by itself, and reports at every step.
            with record.open("w" if folder.is_first_to(f"write {record.name}") else "a") as file:
                print(line, file=file)
        return False
    if exists_uncached(record) and line not in record.read_text().splitlines():
        cause = (
            f"after its training {stage.number}, the resumed script reported another {', '.join(values)} than before"
        )
        client.emit(NondeterminismFound(cause))
        _log.warning(
            "This trial is not exact: %s. The first report stands. If that code reads a file that a later training "
            "overwrites, give each training a file of its own.",
            cause,
        )
    return True
