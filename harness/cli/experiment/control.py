"""The commands that pause, resume and end an experiment."""

import click

from harness.cli.common import options
from harness.cli.common.connecting import connect
from harness.cli.render.output import confirmed, echo, notice, print_json
from harness.cli.render.trials import outcome_lines
from harness.records import BUSY, State
from harness.service import control, deleting
from harness.service.connection import Connection
from harness.service.queries import experiments
from harness.service.queries.outcome import shortfall_of
from harness.service.queries.queue import lost_in_a_pause

_PATIENCE_SECONDS = 10


@click.command()
@options.experiment_id
def pause(experiment_id: int) -> None:
    """Checkpoint at the next optimizer step, and free the slots."""
    connection = connect()
    losses = connection.query(lost_in_a_pause, experiment_id)
    connection.command(control.pause, experiment_id)
    for loss in losses:
        echo(loss)
    _report_stop(connection, experiment_id)


@click.command()
@options.experiment_id
def activate(experiment_id: int) -> None:
    """Resume a paused experiment in the background."""
    connect().command(control.activate, experiment_id)
    echo(f"Activated experiment {experiment_id}")


@click.command()
@options.experiment_id
def cancel(experiment_id: int) -> None:
    """Checkpoint, and end the experiment."""
    connection = connect()
    connection.command(control.cancel, experiment_id)
    _report_stop(connection, experiment_id)


@click.command()
@options.experiment_id
def kill(experiment_id: int) -> None:
    """End the experiment at once, without a checkpoint."""
    connection = connect()
    connection.command(control.kill, experiment_id)
    _report_stop(connection, experiment_id)


@click.command()
@options.experiment_id
@click.option("--polling-interval", type=float, expose_value=False, hidden=True)
@options.as_json
def wait(experiment_id: int, as_json: bool) -> int:
    """Wait until an experiment ends or is paused. Exits 1 unless all of it completed."""
    connection, said = connect(), None
    for state in connection.while_busy(experiment_id):  # noqa: B007 (the last one is the result)
        cause = connection.query(experiments.waiting_for, experiment_id)
        if cause not in (None, said) and not as_json:
            echo(f"Waiting. {cause}", err=True)
        said = cause
    shortfall = connection.query(shortfall_of, experiment_id) if state is State.COMPLETED else None
    if as_json:
        print_json(connection.query(experiments.summary, experiment_id))
    else:
        echo(f"Experiment {experiment_id} is {state}")
        for line in outcome_lines(connection, experiment_id):
            echo(line)
        if shortfall:
            echo(shortfall, err=True)
    return 0 if state is State.COMPLETED and not shortfall else 1


@click.command()
@options.experiment_id
@options.yes
def delete(experiment_id: int, yes: bool) -> int:
    """Delete an experiment with its checkpoints, logs and metrics."""
    connection = connect()
    name = connection.query(experiments.config, experiment_id).name
    if not confirmed(f"Delete experiment {experiment_id} ({name}) and all its checkpoints", yes):
        return 1
    notes = connection.command(deleting.delete_experiment, experiment_id)
    echo(f"Deleted experiment {experiment_id}")
    for note in notes:
        notice(note)
    return 0


def _report_stop(connection: Connection, experiment_id: int) -> None:
    state = connection.wait(experiment_id, _PATIENCE_SECONDS)
    hint = f". To see it through: harness experiment wait {experiment_id}" if state in BUSY else ""
    echo(f"Experiment {experiment_id} is {state}{hint}")
