"""`harness checkpoint`. Each command is imported when it is called."""

import click

from harness.cli.common.groups import Group

_COMMANDS = {
    "list": "checkpoint.records.list_",
    "describe": "checkpoint.records.describe",
    "delete": "checkpoint.records.delete",
    "download": "checkpoint.download.of_checkpoint",
    "inspect": "checkpoint.tools.inspect",
    "verify": "checkpoint.tools.verify",
    "diff": "checkpoint.tools.diff",
    "export": "checkpoint.exporting.export",
    "average": "checkpoint.exporting.average",
}


@click.group(cls=Group, later=_COMMANDS)
def checkpoint() -> None:
    """Find, examine and convert checkpoints. PATH is a checkpoint of any layout, a folder of them, a URL or a uuid."""
