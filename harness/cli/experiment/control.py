"""The commands that pause, resume and end an experiment."""

import click

from harness.cli import options
from harness.cli.connecting import connect
from harness.cli.render.output import confirmed, echo, print_json, say_what_is_borrowed
from harness.cli.render.trials import outcome_lines
from harness.records import BUSY, State
from harness.service import control
from harness.service.connection import Connection
from harness.service.queries import experiments
from harness.service.queries.outcome import shortfall_of

_PATIENCE_SECONDS = 10


@click.command()
@options.experiment_id
def pause(experiment_id: int) -> None:
    """Checkpoint at the next optimizer step, and free the slots."""
    connection = connect()
    control.pause(connection.store, experiment_id)
    _report_stop(connection, experiment_id)


@click.command()
@options.experiment_id
def activate(experiment_id: int) -> None:
    """Resume a paused experiment in the background."""
    connection = connect()
    control.activate(connection.store, experiment_id)
    connection.scheduler.ensure_running()
    echo(f"Activated experiment {experiment_id}")


@click.command()
@options.experiment_id
def cancel(experiment_id: int) -> None:
    """Checkpoint, and end the experiment."""
    connection = connect()
    control.stop(connection.store, experiment_id, kill=False)
    _report_stop(connection, experiment_id)


@click.command()
@options.experiment_id
def kill(experiment_id: int) -> None:
    """End the experiment at once, without a checkpoint."""
    connection = connect()
    control.stop(connection.store, experiment_id, kill=True)
    _report_stop(connection, experiment_id)


@click.command()
@options.experiment_id
@click.option("--polling-interval", type=float, expose_value=False, hidden=True)
@options.as_json
def wait(experiment_id: int, as_json: bool) -> int:
    """Wait until an experiment ends or is paused. Exits 1 unless all of it completed."""
    connection = connect()
    record = connection.wait(experiment_id)
    shortfall = shortfall_of(connection.store, record) if record.state is State.COMPLETED else None
    if as_json:
        print_json(experiments.experiment_summary(connection.store, record))
    else:
        echo(f"Experiment {experiment_id} is {record.state}")
        for line in outcome_lines(connection.store, record):
            echo(line)
        if shortfall:
            echo(shortfall, err=True)
    return 0 if record.state is State.COMPLETED and not shortfall else 1


@click.command()
@options.experiment_id
@options.yes
def delete(experiment_id: int, yes: bool) -> int:
    """Delete an experiment with its checkpoints, logs and metrics."""
    store = connect().store
    name = store.experiment(experiment_id).config.name
    if not confirmed(f"Delete experiment {experiment_id} ({name}) and all its checkpoints", yes):
        return 1
    left = control.delete(store, experiment_id)
    echo(f"Deleted experiment {experiment_id}")
    say_what_is_borrowed(left)
    return 0


def _report_stop(connection: Connection, experiment_id: int) -> None:
    state = connection.wait(experiment_id, _PATIENCE_SECONDS).state
    hint = f". To see it through: harness experiment wait {experiment_id}" if state in BUSY else ""
    echo(f"Experiment {experiment_id} is {state}{hint}")
