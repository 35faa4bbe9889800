"""`harness trial`."""

import click

from harness.cli import download, options
from harness.cli.connecting import connect
from harness.cli.render.logs import LogFilter, print_logs
from harness.cli.render.output import echo, print_json
from harness.cli.render.trials import print_trial
from harness.service import control
from harness.service.queries import experiments, trials


@click.group(commands=[download.of_trial])
def trial() -> None:
    """Look at one trial, or end it."""


@trial.command()
@options.trial_id
@options.with_metrics
@options.as_json
def describe(trial_id: int, with_metrics: bool, as_json: bool) -> None:
    """Show a trial's state, hyperparameters and checkpoints. JSON always has the metrics."""
    connection = connect()
    details = connection.query(trials.describe, trial_id, with_metrics=True)
    if as_json:
        print_json(details)
    else:
        config = connection.query(experiments.config, details["experiment_id"])
        print_trial(details, config.searcher.metric, with_metrics)


@trial.command()
@options.trial_id
@options.follow
@options.rank
@options.head
@options.tail
@options.as_json
def logs(trial_id: int, follow: bool, rank: int | None, head: int | None, tail: int | None, as_json: bool) -> None:
    """Print what a trial wrote, over all its attempts."""
    connection = connect()
    experiment_id = connection.query(trials.status, trial_id).experiment_id
    print_logs(connection, experiment_id, trial_id, LogFilter(rank, head, tail), follow, as_json)


@trial.command()
@options.trial_id
def kill(trial_id: int) -> None:
    """End a trial at once, without a checkpoint. The rest of its search goes on."""
    connect().command(control.kill_trial, trial_id)
    echo(f"Killed trial {trial_id}")
