"""Tables, JSON and numbers as the commands print them."""

import json
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, TextIO

import click

from harness.errors import InputError
from harness.formats import strict_json, write_csv
from harness.protocol.log_lines import format_value
from harness.text import one_line, printable

DASHBOARD_HINT = "To watch it in a browser: harness ui"


def echo(text: object = "", err: bool = False, nl: bool = True) -> None:
    """Print as `click.echo` does. All output goes through here, so that none steers a terminal or shows a password."""
    click.echo(printable(str(text)), err=err, nl=nl)


def print_json(value: Any) -> None:
    click.echo(json.dumps(strict_json(value), indent=2))


def local_time(timestamp: str | None) -> str | None:
    return datetime.fromisoformat(timestamp).astimezone().strftime("%Y-%m-%d %H:%M:%S") if timestamp else None


def notice(text: str) -> None:
    echo(text, err=True)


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
    write_csv(rows, file or sys.stdout)


def print_table(rows: Iterable[Sequence[Any]]) -> None:
    for line in table_lines(rows):
        click.echo(line)


def table_lines(rows: Iterable[Sequence[Any]]) -> list[str]:
    """Return the table's lines, never wrapped or cut, so that a path can be copied and a line can be searched."""
    cells = [[format_value(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in cells]
