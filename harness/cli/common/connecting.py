"""Gives a command its connection to the home."""

import click

from harness.cli.render.output import notice
from harness.service.connection import Connection, connected


def connect() -> Connection:
    """Return a connection that is closed when the command ends, so that `harness.db` is then complete."""
    return click.get_current_context().with_resource(connected(notice))
