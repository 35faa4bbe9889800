"""Tables, JSON and numbers as the commands print them."""

import json
import math
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

import click

from harness.attempt.log_lines import shown


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings that `float` and `Number` read back."""
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    return [_strict(item) for item in value] if isinstance(value, list) else value


def print_json(value: Any) -> None:
    click.echo(json.dumps(_strict(value), indent=2))


def local_time(timestamp: str | None) -> str | None:
    return datetime.fromisoformat(timestamp).astimezone().strftime("%Y-%m-%d %H:%M:%S") if timestamp else None


def byte_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def print_table(rows: Iterable[Sequence[Any]]) -> None:
    """Never wrapped or cut, so that a path can be copied and a line can be searched."""
    cells = [[shown(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
