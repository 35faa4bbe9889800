"""Where ranks listen."""

import socket

LOOPBACK = "127.0.0.1"


def loopback_interface() -> str:
    return next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")


def on_loopback() -> dict[str, str]:
    """The variables that keep the ranks of one machine off the network."""
    return {"GLOO_SOCKET_IFNAME": loopback_interface(), "NCCL_SOCKET_IFNAME": f"={loopback_interface()}"}
