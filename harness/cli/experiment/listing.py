"""`harness experiment list`. It has a module of its own, so that it starts without what the other commands import."""

from collections.abc import Sequence
from typing import Any

import click

from harness.cli.common import options
from harness.cli.common.connecting import connect
from harness.cli.render.output import echo, local_time, print_listing
from harness.service.queries.summaries import summaries
from harness.service.queries.views import ExperimentSummary


def experiment_rows(found: Sequence[ExperimentSummary]) -> list[Sequence[Any]]:
    rows = [(s["id"], s["name"], s["state"], f"{s['progress']:.0%}", local_time(s["created_at"])) for s in found]
    return [("ID", "Name", "State", "Progress", "Created"), *rows]


@click.command("list")
@click.option("-a", "--all", "with_archived", is_flag=True, help="Include those that are archived.")
@options.as_csv
@options.as_json
def list_(with_archived: bool, as_csv: bool, as_json: bool) -> None:
    """List the experiments. Short: ls."""
    found = connect().query(summaries, with_archived)
    print_listing(experiment_rows(found), found, as_csv, as_json)
    for each in found:
        if each["waiting_for"] and not (as_csv or as_json):
            echo(f"Experiment {each['id']} is waiting. {each['waiting_for']}")
