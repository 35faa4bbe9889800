"""The commands on the checkpoints that the home has recorded."""

import click

from harness.cli.checkpoint.names import uuid_or_path
from harness.cli.common import options
from harness.cli.common.connecting import connect
from harness.cli.render.origins import git_text
from harness.cli.render.output import (
    confirmed,
    echo,
    notice,
    print_listing,
)
from harness.service import deleting
from harness.service.queries import checkpoints, experiments, trials
from harness.text import byte_size


@click.command("list")
@click.argument("experiment_id", type=options.ID, required=False)
@click.option("-a", "--all", "with_deleted", is_flag=True, help="Include those that retention has deleted.")
@options.as_csv
@options.as_json
def list_(experiment_id: int | None, with_deleted: bool, as_csv: bool, as_json: bool) -> None:
    """List the checkpoints of one experiment, or of all, oldest first."""
    connection = connect()
    experiment_ids = [experiment_id] if experiment_id else connection.query(experiments.ids)
    trial_ids = [trial_id for each in experiment_ids for trial_id in connection.query(trials.ids, each)]
    found = connection.query(checkpoints.of_trials, trial_ids, with_deleted)
    keys = ("experiment_id", "trial_id", "batches", "searcher_metric", "state", "reason")
    rows = [(*map(view.get, keys), byte_size(view["size"]), view["path"]) for view in found]
    header = "Experiment", "Trial", "Batches", "Metric", "State", "Reason", "Size", "Path"
    print_listing([header, *rows], found, as_csv, as_json)


@click.command()
@click.argument("uuid", type=uuid_or_path)
@options.as_json
def describe(uuid: str, as_json: bool) -> None:
    """Show what the home has recorded of the checkpoint with this uuid or path."""
    view = connect().query(checkpoints.report, uuid)
    print_listing({**view, "git": git_text(view["git"])}.items(), view, False, as_json)


@click.command()
@click.argument("uuids", metavar="UUID[,UUID...]")
@options.yes
def delete(uuids: str, yes: bool) -> int:
    """Delete checkpoints. Their records stay."""
    listed = list(dict.fromkeys(uuid_or_path(each.strip()) for each in uuids.split(",")))
    if not confirmed(f"Delete {', '.join(listed)}", yes):
        return 1
    notes = connect().command(deleting.delete_checkpoints, listed)
    echo(f"Deleted {', '.join(listed)}")
    for note in notes:
        notice(note)
    return 0
