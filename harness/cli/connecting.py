import click

from harness.cli.output import notice
from harness.scheduler.connection import Connection


def connect() -> Connection:
    """Closed when the command ends. Otherwise its writes would stay in SQLite's log, and `harness.db` be incomplete."""
    connection = Connection(notice)
    click.get_current_context().call_on_close(connection.store.close)
    return connection
