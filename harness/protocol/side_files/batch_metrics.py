"""Each batch's own training metrics. They are too many for the database, so they stay in the attempt's folder."""

import contextlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.side_files.usage import read_lines


def append(folder: AttemptFolder, batches: int, columns: Mapping[str, list[Any]]) -> None:
    with contextlib.suppress(OSError), folder.batch_metrics.open("ab", buffering=0) as file:
        file.write(json.dumps([batches, columns]).encode() + b"\n")


def read(oldest_first: Iterable[AttemptFolder]) -> dict[int, list[dict[str, Any]]]:
    """Return a dict of metrics for each batch, grouped by the position of their report."""
    reports = (line for folder in oldest_first for line in read_lines(folder.batch_metrics))
    return {
        batches: [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        for batches, columns in reports
    }
