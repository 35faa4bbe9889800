"""The `download` commands of experiments, trials and checkpoints."""

from pathlib import Path

import click

from harness.cli.checkpoint.names import uuid_or_path
from harness.cli.common import options
from harness.cli.common.connecting import connect
from harness.cli.render.output import echo, notice, print_json
from harness.errors import InputError
from harness.protocol.log_lines import format_value
from harness.service.connection import Connection
from harness.service.downloads import copy_out, is_written_for_determined, pack_code
from harness.service.queries import checkpoints, experiments, trials
from harness.service.queries.checkpoints import Ranking, kept_checkpoint
from harness.text import abbreviate

_sort_by = click.option("--sort-by", metavar="METRIC", help="Rank by this validation metric, not the searcher's.")
_direction = click.option("--smaller-is-better", type=bool, metavar="BOOL", help="Left out, as for the searcher.")
_quiet = click.option("-q", "--quiet", is_flag=True, help="Print only the path.")
_folder = click.option("-o", "--output-dir", type=options.PATH, help="Default: checkpoints/UUID.")


def _copy_one(connection: Connection, uuid: str, folder: Path | None, quiet: bool) -> None:
    path = connection.command(copy_out, uuid, folder or Path("checkpoints", uuid), for_determined=True)
    echo(path if quiet else f"Checkpoint {uuid}: {path}")


@click.command("download")
@options.experiment_id
@click.option("--top-n", type=click.IntRange(1), default=1, metavar="K", help="How many trials. Default: 1.")
@_sort_by
@_direction
@click.option("-o", "--output-dir", type=options.PATH, default="checkpoints", help="Default: checkpoints.")
@_quiet
@options.as_json
def download(
    experiment_id: int,
    top_n: int,
    sort_by: str | None,
    smaller_is_better: bool | None,
    output_dir: Path,
    quiet: bool,
    as_json: bool,
) -> None:
    """Copy the best checkpoint of each of the best trials into a folder named by its uuid."""
    connection = connect()
    top = connection.query(checkpoints.best_or_refuse, experiment_id, top_n, Ranking(sort_by, smaller_is_better))
    metric = sort_by or connection.query(experiments.config, experiment_id).searcher.metric
    for_determined = connection.query(is_written_for_determined, experiment_id)
    for view in top:
        view["path"] = str(connection.command(copy_out, view["uuid"], output_dir / view["uuid"], for_determined))
        if not as_json:
            result = f"{format_value(metric)}={format_value(view['searcher_metric'])} at batch {view['batches']}"
            echo(view["path"] if quiet else f"Trial {view['trial_id']}, {result}: {view['path']}")
    if as_json:
        print_json(top)


@click.command("download")
@options.trial_id
@click.option("--best", is_flag=True, help="The one with the best validation.")
@click.option("--latest", is_flag=True, help="The newest.")
@click.option("--uuid", type=uuid_or_path, help="This one.")
@_sort_by
@_direction
@_folder
@_quiet
def of_trial(
    trial_id: int,
    best: bool,
    latest: bool,
    uuid: str | None,
    sort_by: str | None,
    smaller_is_better: bool | None,
    output_dir: Path | None,
    quiet: bool,
) -> None:
    """Copy one of a trial's checkpoints, with Determined's state_dict.pth beside our files."""
    if best + latest + bool(uuid) != 1:
        raise InputError("Say which checkpoint, with one of --best, --latest and --uuid.")
    connection = connect()
    experiment_id = connection.query(trials.status, trial_id).experiment_id
    kept = [
        each for each in connection.query(checkpoints.kept, experiment_id, trial_id) if uuid in (None, each["uuid"])
    ]
    if not kept:
        raise InputError(f"Trial {trial_id} has no such checkpoint. See `harness e lc {experiment_id}`.")
    chosen = max(kept, key=lambda each: each["batches"])
    if best:
        ranking = Ranking(sort_by, smaller_is_better)
        (chosen,) = connection.query(checkpoints.best_or_refuse, experiment_id, 1, ranking, trial_id)
    _copy_one(connection, chosen["uuid"], output_dir, quiet)


@click.command("download")
@click.argument("uuid", type=uuid_or_path)
@_folder
@_quiet
def of_checkpoint(uuid: str, output_dir: Path | None, quiet: bool) -> None:
    """Copy the checkpoint with this uuid or path, with Determined's state_dict.pth beside our files."""
    connection = connect()
    _copy_one(connection, connection.query(kept_checkpoint, uuid).uuid, output_dir, quiet)


@click.command("download-model-def")
@options.experiment_id
@click.option("-o", "--output-dir", type=options.PATH, default=".", help="Default: the current folder.")
def download_model_def(experiment_id: int, output_dir: Path) -> None:
    """Pack an experiment's code into a .tgz file."""
    path, left_out = connect().command(pack_code, experiment_id, output_dir)
    if left_out:
        notice(f"Left out, since they may hold secrets: {abbreviate(left_out, most=10)}.")
    echo(path)
