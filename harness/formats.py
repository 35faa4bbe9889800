"""Writes results as JSON and CSV that any program reads back, and that no spreadsheet takes for a formula."""

import csv
import json
import math
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any, TextIO

from harness.text import printable, without_url_passwords

_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")  # also in their full-width forms


def strict_json(value: Any) -> Any:
    """Return the value as strict JSON, in which NaN and infinity become strings that `float` reads back."""
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, str):
        return without_url_passwords(value)
    if isinstance(value, dict):
        return {key: strict_json(item) for key, item in value.items()}
    return [strict_json(item) for item in value] if isinstance(value, list) else value


def exact_time(seconds: float | None) -> str | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


def write_csv(rows: Iterable[Sequence[Any]], file: TextIO) -> None:
    csv.writer(file, lineterminator="\n").writerows(map(_cell, row) for row in rows)


def _cell(value: Any) -> str:
    """Return a CSV cell. A number keeps every digit, and text that looks like a formula gets a leading quote."""
    if value is None or isinstance(value, int | float):
        return "" if value is None else json.dumps(value)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = printable(text.replace("\r", "\n"))  # a bare return would begin a row
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\n")) else text
