"""Tables, JSON and numbers as the commands print them."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

import click


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings that `float` and `Number` read back."""
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    return [_strict(item) for item in value] if isinstance(value, list) else value


def print_json(value: Any) -> None:
    click.echo(json.dumps(_strict(value), indent=2))


def shown(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.6g}"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return "".join(character if character.isprintable() else " " for character in text)


def metrics_text(metrics: Mapping[str, Any]) -> str:
    pairs = {name: value for name, value in metrics.items() if name not in ("batches", "epochs")}
    return "  ".join(f"{name}={shown(value)[:60]}" for name, value in pairs.items())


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
