"""`harness experiment diff`."""

import click

from harness.cli.common import options
from harness.cli.common.connecting import connect
from harness.cli.render.output import echo, print_json, print_table
from harness.service.queries.comparing import diff as differences
from harness.service.queries.views import Change, ExperimentDiff
from harness.text import one_line

_MOST_LINES_OF_A_PATCH = 80


@click.command()
@click.argument("a", type=options.ID)
@click.argument("b", type=options.ID)
@options.as_json
def diff(a: int, b: int, as_json: bool) -> None:
    """Show what differs between two experiments: config, code, packages and results."""
    found = connect().query(differences.diff, a, b)
    if as_json:
        print_json(found)
        return
    _print_changes("Config", found["config"], found)
    _print_code(found)
    if found["packages"] is None:
        echo("Packages: not known, since release 0.1.0 did not record them.\n")
    else:
        _print_changes("Packages", found["packages"], found)
    _print_changes("Results", found["results"], found, is_last=True)


def _print_changes(title: str, changes: list[Change], found: ExperimentDiff, is_last: bool = False) -> None:
    if changes:
        header = title, f"Experiment {found['a']}", f"Experiment {found['b']}"
        print_table([header, *((each["name"], each["a"], each["b"]) for each in changes)])
    else:
        echo(f"{title}: the same.")
    echo(nl=not is_last)


def _print_code(found: ExperimentDiff) -> None:
    if found["git"]:
        _print_changes("Git", found["git"], found)
    if not found["code"]:
        echo("Code: the same.\n")
    for file in found["code"]:
        lines = (file["patch"] or "").splitlines()
        if (more := len(lines) - _MOST_LINES_OF_A_PATCH) > 0:
            lines[_MOST_LINES_OF_A_PATCH:] = [f"({more:,} more lines, which --json has)"]
        echo("\n".join([f"Code: {one_line(file['name'])} is {file['change']}.", *lines, ""]))
