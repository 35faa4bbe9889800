import dataclasses
import sys
from pathlib import Path

import click

from harness.attempt.start import Start
from harness.cli import options
from harness.cli.describing import outcome_lines, print_logs, print_trial
from harness.cli.leaderboard import leaderboard
from harness.cli.output import local_time, print_json, print_table
from harness.cli.results import download, metrics
from harness.cli.sharing import set_
from harness.cli.starting_point import settled_start, start_options
from harness.errors import InputError
from harness.scheduler import control, submission, views
from harness.scheduler.connection import Connection
from harness.scheduler.store.records import BUSY, State

_PATIENCE_SECONDS = 10


@click.group(commands=[download, metrics, set_])
def experiment() -> None:
    """Run experiments in the background, and look after them."""


@experiment.command()
@options.config_file
@options.code_folder
@options.overrides
@start_options
def create(config: Path, code: Path | None, overrides: tuple[str, ...], start: Start) -> None:
    """Start an experiment in the background. DIR holds the code, and defaults to CONFIG's folder."""
    submitted = submission.read_submission(config, code, overrides, start)
    connection = Connection()
    submitted = dataclasses.replace(submitted, start=settled_start(connection.store, submitted))
    created = submission.create(connection.store, submitted)
    connection.scheduler.ensure_running()
    click.echo(f"Created experiment {created.id}")


@experiment.command("list")
@options.as_json
def list_(as_json: bool) -> None:
    """List all experiments."""
    store = Connection().store
    summaries = [views.experiment_summary(store, record) for record in store.experiments()]
    if as_json:
        print_json(summaries)
        return
    rows = [(s["id"], s["name"], s["state"], f"{s['progress']:.0%}", local_time(s["created_at"])) for s in summaries]
    print_table([("ID", "Name", "State", "Progress", "Created"), *rows])


@experiment.command()
@options.experiment_id
@options.with_metrics
@options.as_json
def describe(experiment_id: int, with_metrics: bool, as_json: bool) -> None:
    """Show an experiment and its trials, best first. JSON also has the config."""
    store = Connection().store
    record = store.experiment(experiment_id)
    details = views.experiment_details(store, record, with_metrics or not as_json)
    if as_json:
        print_json(details)
        return
    print_table(
        [
            ("Experiment", details["id"]),
            ("Name", details["name"]),
            ("State", details["state"]),
            ("Created", local_time(details["created_at"])),
            ("Ended", local_time(details["ended_at"])),
        ]
    )
    searcher = record.config.searcher
    if searcher.is_a_search:
        click.echo()
        print_table(leaderboard(details, record.config))
        click.echo("\n".join(["", *outcome_lines(store, record)]))
    for trial in details["trials"] if with_metrics or not searcher.is_a_search else ():
        click.echo()
        print_trial(trial, searcher.metric, with_metrics)


@experiment.command()
@options.experiment_id
@options.follow
@options.rank
@options.as_json
def logs(experiment_id: int, follow: bool, rank: int | None, as_json: bool) -> None:
    """Print what an experiment's trials wrote."""
    connection = Connection()
    record = connection.store.experiment(experiment_id)
    print_logs(connection, record.id, None, follow, rank, as_json)


@experiment.command()
@options.experiment_id
def pause(experiment_id: int) -> None:
    """Checkpoint at the next optimizer step, and free the slots."""
    connection = Connection()
    control.pause(connection.store, experiment_id)
    _report_stop(connection, experiment_id)


@experiment.command()
@options.experiment_id
def activate(experiment_id: int) -> None:
    """Resume a paused experiment in the background."""
    connection = Connection()
    control.activate(connection.store, experiment_id)
    connection.scheduler.ensure_running()
    click.echo(f"Activated experiment {experiment_id}")


@experiment.command()
@options.experiment_id
def cancel(experiment_id: int) -> None:
    """Checkpoint, and end the experiment."""
    connection = Connection()
    control.stop(connection.store, experiment_id, kill=False)
    _report_stop(connection, experiment_id)


@experiment.command()
@options.experiment_id
def kill(experiment_id: int) -> None:
    """End the experiment at once, without a checkpoint."""
    connection = Connection()
    control.stop(connection.store, experiment_id, kill=True)
    _report_stop(connection, experiment_id)


@experiment.command()
@options.experiment_id
@options.as_json
def wait(experiment_id: int, as_json: bool) -> int:
    """Wait until an experiment ends or is paused. Exits 1 unless it completed."""
    connection = Connection()
    record = connection.wait(experiment_id)
    if as_json:
        print_json(views.experiment_summary(connection.store, record))
    else:
        click.echo(f"Experiment {experiment_id} is {record.state}")
        for line in outcome_lines(connection.store, record):
            click.echo(line)
    return 0 if record.state is State.COMPLETED else 1


@experiment.command("continue")
@options.experiment_id
@options.overrides
def continue_(experiment_id: int, overrides: tuple[str, ...]) -> None:
    """Train on in the background, from the last checkpoint of an experiment that has ended or is paused."""
    connection = Connection()
    control.continue_(connection.store, experiment_id, overrides)
    connection.scheduler.ensure_running()
    click.echo(f"Continued experiment {experiment_id}")
    if any(override.strip().startswith("hyperparameters") for override in overrides):
        click.echo("Optimizers and schedulers keep their saved settings, the learning rate included.", err=True)


@experiment.command()
@options.experiment_id
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
def delete(experiment_id: int, yes: bool) -> int:
    """Delete an experiment with its checkpoints, logs and metrics."""
    store = Connection().store
    name = store.experiment(experiment_id).config.name
    if not yes and not (sys.stdin and sys.stdin.isatty()):
        raise InputError(f"Deleting experiment {experiment_id} also deletes its checkpoints. Add --yes to confirm.")
    if not yes and not click.confirm(f"Delete experiment {experiment_id} ({name}) and all its checkpoints?"):
        return 1
    control.delete(store, experiment_id)
    click.echo(f"Deleted experiment {experiment_id}")
    return 0


def _report_stop(connection: Connection, experiment_id: int) -> None:
    state = connection.wait(experiment_id, _PATIENCE_SECONDS).state
    hint = f". To see it through: harness experiment wait {experiment_id}" if state in BUSY else ""
    click.echo(f"Experiment {experiment_id} is {state}{hint}")
