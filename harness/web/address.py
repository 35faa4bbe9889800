"""Where the dashboard listens, and by which names a browser may reach it."""

import contextlib
import errno
import ipaddress
import socket
import urllib.parse
from dataclasses import dataclass

from harness.errors import InputError, cause_of

FIRST_PORT = 8642
_PORTS_TRIED = 100
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")


def listen(host: str, port: int | None) -> socket.socket:
    """Return a listening socket. Without a port, it has the first free one from `FIRST_PORT` on."""
    try:
        family = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][0]
    except (OSError, UnicodeError):
        raise InputError(f"--host is {host!r}, which is no known address. Give one of this machine's.") from None
    for candidate in range(FIRST_PORT, FIRST_PORT + _PORTS_TRIED) if port is None else [port]:
        try:
            listener = socket.create_server((host, candidate), family=family, backlog=128)
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Otherwise each answer waits 40 ms.
            return listener
        except OSError as error:
            if error.errno != errno.EADDRINUSE or port is not None:
                cause = cause_of(error).partition(" (while")[0]
                raise InputError(
                    f"Cannot listen on {host}, port {candidate}: {cause}. Change --port or --host."
                ) from None
    raise InputError(f"Ports {FIRST_PORT} to {candidate} are all in use. Choose another with --port.")


def checked_public_url(url: str) -> urllib.parse.SplitResult:
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(url)
        is_plain = not (parts.query or parts.fragment or parts.username) and parts.port != 0
        if parts.scheme in ("http", "https") and parts.hostname and is_plain:
            return parts._replace(path=parts.path.rstrip("/"))
    raise InputError(f"--url is {url!r}. Give the address in the browser, such as https://hub.example/proxy/8642/.")


@dataclass(frozen=True)
class Address:
    host: str  # as the user gave it
    bound_to: str
    port: int
    public_url: urllib.parse.SplitResult | None = None  # of a proxy

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.bound_to).is_loopback

    @property
    def prefix(self) -> str:
        return urllib.parse.unquote(self.public_url.path) if self.public_url else ""

    @property
    def url(self) -> str:
        if self.public_url:
            return f"{self.public_url.geturl()}/"
        name = socket.gethostname() if ipaddress.ip_address(self.bound_to).is_unspecified else self.host
        return f"http://{f'[{name}]' if ':' in name else name}:{self.port}/"

    def answers_to(self, host_header: str) -> bool:
        """Return whether the name is ours. The port is not compared, since a tunnel may have another.

        Any other name may be an attacker's, which DNS leads here so that their page counts as this one.
        """
        try:
            name = urllib.parse.urlsplit(f"//{host_header}").hostname
        except ValueError:
            return False
        if name is None or "@" in host_header:
            return False
        if name in (*_LOOPBACK_NAMES, self.host.lower(), self.public_url and self.public_url.hostname):
            return True
        return not self.is_loopback and (_is_an_ip_address(name) or name == socket.gethostname().lower())

    def is_own_origin(self, origin: str, host_header: str) -> bool:
        public = self.public_url and f"{self.public_url.scheme}://{self.public_url.netloc}".lower()
        return origin.lower() in (f"http://{host_header}".lower(), f"https://{host_header}".lower(), public)


def _is_an_ip_address(name: str) -> bool:
    with contextlib.suppress(ValueError):
        return bool(ipaddress.ip_address(name))
    return False
