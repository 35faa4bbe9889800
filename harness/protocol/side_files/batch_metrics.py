"""Each batch's own training metrics. They are too many for the database, so they stay in the attempt's folder."""

import contextlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from harness.protocol.attempt_folder import AttemptFolder
from harness.system.files import has_appeared


def append(folder: AttemptFolder, batches: int, columns: Mapping[str, list[Any]]) -> None:
    with contextlib.suppress(OSError), folder.batch_metrics.open("ab", buffering=0) as file:
        file.write(json.dumps([batches, columns]).encode() + b"\n")


def read(oldest_first: Iterable[AttemptFolder]) -> dict[int, list[dict[str, Any]]]:
    """Return a dict of metrics for each batch, grouped by the position of their report."""
    found = {}
    for folder in (folder for folder in oldest_first if has_appeared(folder.batch_metrics)):
        for line in folder.batch_metrics.read_bytes().splitlines():
            with contextlib.suppress(ValueError):  # torn by a kill
                batches, columns = json.loads(line)
                found[batches] = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return found
