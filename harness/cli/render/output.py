"""Tables, JSON and numbers as the commands print them."""

import csv
import json
import math
import sys
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any, TextIO

import click

from harness.errors import InputError
from harness.protocol.log_lines import format_value
from harness.text import one_line, printable, without_url_passwords

_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")  # also in their full-width forms


def echo(text: object = "", err: bool = False, nl: bool = True) -> None:
    """Print as `click.echo` does. All output goes through here, so that none steers a terminal or shows a password."""
    click.echo(printable(str(text)), err=err, nl=nl)


def _strict(value: Any) -> Any:
    """Return the value as strict JSON, in which NaN and infinity become strings that `float` reads back."""
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, str):
        return without_url_passwords(value)
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    return [_strict(item) for item in value] if isinstance(value, list) else value


def print_json(value: Any) -> None:
    click.echo(json.dumps(_strict(value), indent=2))


def local_time(timestamp: str | None) -> str | None:
    return datetime.fromisoformat(timestamp).astimezone().strftime("%Y-%m-%d %H:%M:%S") if timestamp else None


def exact_time(seconds: float | None) -> str | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


def notice(text: str) -> None:
    echo(text, err=True)


def say_what_is_borrowed(locations: Iterable[str]) -> None:
    for location in locations:
        notice(f"{location} is left alone, since the home that this one was copied from may use it.")


def confirmed(deed: str, yes: bool) -> bool:
    """Ask whether to do the deed, which is worded as in "Delete experiment 3"."""
    if not yes and not (sys.stdin and sys.stdin.isatty()):
        raise InputError(f"{one_line(deed)}? Add --yes to confirm.")
    return yes or click.confirm(f"{one_line(deed)}?")


def print_listing(rows: Iterable[Sequence[Any]], document: Any, as_csv: bool, as_json: bool) -> None:
    if as_csv and as_json:
        raise InputError("--csv and --json cannot be combined. Keep one.")
    if as_json:
        print_json(document)
    else:
        (print_csv if as_csv else print_table)(rows)


def print_csv(rows: Iterable[Sequence[Any]], file: TextIO | None = None) -> None:
    writer = csv.writer(file or sys.stdout, lineterminator="\n")
    for row in rows:
        writer.writerow(map(_cell, row))


def _cell(value: Any) -> str:
    """Return a CSV cell. A number keeps every digit, and text that looks like a formula gets a leading quote."""
    if value is None or isinstance(value, int | float):
        return "" if value is None else json.dumps(value)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = printable(text.replace("\r", "\n"))  # a bare return would begin a row
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\n")) else text


def print_table(rows: Iterable[Sequence[Any]]) -> None:
    for line in table_lines(rows):
        click.echo(line)


def table_lines(rows: Iterable[Sequence[Any]]) -> list[str]:
    """Return the table's lines, never wrapped or cut, so that a path can be copied and a line can be searched."""
    cells = [[format_value(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in cells]
