"""`harness experiment set`, `label` and `archive`: changes that take effect at once."""

import click

from harness.cli.common import options
from harness.cli.common.connecting import connect
from harness.cli.common.groups import Group
from harness.cli.render.output import confirmed, echo
from harness.config.sections.base import LARGEST_COUNT
from harness.errors import InputError
from harness.service import control
from harness.service.queries import checkpoints
from harness.text import one_line

_COUNT = click.IntRange(0, LARGEST_COUNT)


@click.group("set", cls=Group)
def set_() -> None:
    """Change an experiment's title, its share of the slots, or which checkpoints it keeps."""


@set_.command()
@options.experiment_id
@click.argument("value", type=_COUNT)
def priority(experiment_id: int, value: int) -> None:
    """Set an experiment's priority. A smaller VALUE is more urgent. The default is 42."""
    connect().command(control.set_resource, experiment_id, "priority", value)
    echo(f"Experiment {experiment_id} has priority {value}")


@set_.command("max-slots")
@options.experiment_id
@click.argument("value")
def max_slots(experiment_id: int, value: str) -> None:
    """Set the most slots that an experiment's trials hold together, or `none`."""
    if value.lower() != "none" and not (value.isdecimal() and len(value) < 10):
        raise InputError(f"max-slots is {value!r}. Give a whole number, or none for no limit.")
    connect().command(control.set_resource, experiment_id, "max_slots", int(value) if value.isdecimal() else None)
    echo(f"Experiment {experiment_id} has max-slots {value}")


@set_.command()
@options.experiment_id
@click.argument("text")
def name(experiment_id: int, text: str) -> None:
    """Set the name that listings show for an experiment."""
    connect().command(control.set_keys, experiment_id, {"name": text})
    echo(f"Experiment {experiment_id} has the name {one_line(text)}")


@set_.command()
@options.experiment_id
@click.argument("text")
def description(experiment_id: int, text: str) -> None:
    """Set an experiment's description."""
    connect().command(control.set_keys, experiment_id, {"description": text})
    echo(f"Experiment {experiment_id} has the description {one_line(text)}")


@set_.command("gc-policy")
@options.experiment_id
@click.option("--save-experiment-best", type=_COUNT, metavar="N")
@click.option("--save-trial-best", type=_COUNT, metavar="N")
@click.option("--save-trial-latest", type=_COUNT, metavar="N")
@options.yes
def gc_policy(experiment_id: int, yes: bool, **counts: int | None) -> int:
    """Set which checkpoints an experiment keeps. The others are deleted now."""
    connection, policy = connect(), {key: count for key, count in counts.items() if count is not None}
    before = len(connection.query(checkpoints.kept, experiment_id))
    if not confirmed(f"Delete the checkpoints of experiment {experiment_id} that this does not keep", yes):
        return 1
    connection.command(control.set_retention, experiment_id, policy)
    echo(f"Experiment {experiment_id} keeps {len(connection.query(checkpoints.kept, experiment_id))} of {before}")
    return 0


@click.group()
def label() -> None:
    """Add or remove an experiment's labels."""


@label.command()
@options.experiment_id
@click.argument("text")
def add(experiment_id: int, text: str) -> None:
    connect().command(control.relabel, experiment_id, add=[text])
    echo(f"Added the label {one_line(text)} to experiment {experiment_id}")


@label.command()
@options.experiment_id
@click.argument("text")
def remove(experiment_id: int, text: str) -> None:
    connect().command(control.relabel, experiment_id, remove=[text])
    echo(f"Removed the label {one_line(text)} from experiment {experiment_id}")


@click.command()
@options.experiment_id
def archive(experiment_id: int) -> None:
    """Leave an experiment that has ended out of `list`."""
    connect().command(control.set_archived, experiment_id, True)
    echo(f"Archived experiment {experiment_id}")


@click.command()
@options.experiment_id
def unarchive(experiment_id: int) -> None:
    """Show an archived experiment in `list` again."""
    connect().command(control.set_archived, experiment_id, False)
    echo(f"Unarchived experiment {experiment_id}")
