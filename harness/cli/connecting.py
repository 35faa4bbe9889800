import click

from harness.cli.render.output import notice
from harness.service.connection import Connection


def connect() -> Connection:
    """Closed when the command ends. Otherwise its writes would stay in SQLite's log, and `harness.db` be incomplete."""
    connection = Connection(notice)
    click.get_current_context().call_on_close(connection.store.close)
    return connection
