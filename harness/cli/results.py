"""`harness experiment metrics` and `download`: results for other tools."""

from pathlib import Path

import click

from harness.attempt.log_lines import shown
from harness.cli import options
from harness.cli.output import print_csv, print_json, print_table
from harness.errors import InputError
from harness.scheduler import views
from harness.scheduler.connection import Connection
from harness.scheduler.storage import copy_out


@click.command()
@options.experiment_id
@click.option("--group", type=click.Choice(views.GROUPS), help="Only these reports.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@options.as_json
def metrics(experiment_id: int, group: str | None, as_csv: bool, as_json: bool) -> None:
    """Print every report of metrics of an experiment's trials."""
    if as_csv and as_json:
        raise InputError("--csv and --json cannot be combined. Keep one.")
    store = Connection().store
    trials = store.trials(store.experiment(experiment_id).id)
    rows = list(views.metric_rows(store, trials, [group] if group else views.GROUPS))
    if as_json:
        print_json(rows)
        return
    place = "trial_id", "group", "batches"
    names = dict.fromkeys(n for row in rows for n, v in row["metrics"].items() if (n, v) != ("batches", row["batches"]))
    header = [*place, *(f"metrics.{name}" if name in place else name for name in names)]
    cells = [[*(row[key] for key in place), *map(row["metrics"].get, names)] for row in rows]
    (print_csv if as_csv else print_table)([header, *cells])


@click.command()
@options.experiment_id
@click.option("--top-n", type=click.IntRange(1), default=1, metavar="K", help="How many trials. Default: 1.")
@click.option("-o", "--output-dir", type=options.PATH, default="checkpoints", help="Default: checkpoints.")
@options.as_json
def download(experiment_id: int, top_n: int, output_dir: Path, as_json: bool) -> None:
    """Copy the best checkpoint of each of the best trials into a folder named by its uuid."""
    store = Connection().store
    experiment = store.experiment(experiment_id)
    metric = experiment.config.searcher.metric
    if not (top := views.top_checkpoints(store, experiment, top_n)):
        raise InputError(
            f"Experiment {experiment_id} has no checkpoint with a validation of {metric}. "
            f"`harness checkpoint list {experiment_id}` shows those that it has."
        )
    for view in top:
        view["path"] = str(copy_out(store, view["uuid"], output_dir / view["uuid"]))
        if not as_json:
            result = f"{metric}={shown(view['searcher_metric'])} at batch {view['batches']}"
            click.echo(f"Trial {view['trial_id']}, {result}: {view['path']}")
    if as_json:
        print_json(top)
