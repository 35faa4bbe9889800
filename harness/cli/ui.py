"""`harness ui`: the dashboard."""

import contextlib
import secrets
import signal

import click

from harness.cli.render.output import notice
from harness.service.connection import make_readable
from harness.web.address import FIRST_PORT, Address, checked_public_url, listen


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), help=f"Left out, {FIRST_PORT} or the next free one.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--url", metavar="URL", help="Its address in the browser, if that is a proxy's.")
def ui(port: int | None, host: str, url: str | None) -> None:
    """Serve the dashboard, until Ctrl-C. Open the URL that this prints.

    From another machine, forward the port: ssh -L 8642:localhost:8642 THIS_MACHINE
    """
    public_url = None if url is None else checked_public_url(url)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with listen(host, port) as listener, contextlib.suppress(KeyboardInterrupt):
        make_readable(notice)
        bound_to, bound_port, *_ = listener.getsockname()
        address, token = Address(host, bound_to, bound_port, public_url), secrets.token_urlsafe(32)
        click.echo(f"{address.url}?token={token}")  # Our own `echo` would hide the token.
        if not address.is_loopback:
            notice(
                "Other machines can reach it, and plain HTTP shows the token to the network. An SSH tunnel does not."
            )
        notice("The dashboard is at that URL, until Ctrl-C. Keep it private: whoever has it can run code as you.")
        from harness.web.app import serve  # The socket holds a browser's requests while this is imported.

        serve(listener, address, token)
