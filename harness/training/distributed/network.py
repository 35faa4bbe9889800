"""Where ranks listen, and how they learn each other's addresses."""

import os
import socket
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from harness.protocol.spec import AttemptSpec
from harness.ranks import RankInfo
from harness.system.files import exists_uncached, write_once

LOOPBACK = "127.0.0.1"
_ADDRESS_VARIABLE = "HARNESS_NODE_ADDRESS"
_NODE_VARIABLE = "HARNESS_NODE"
_POLL_SECONDS = 0.1


def settle_on_node(addresses: Sequence[str], node: int) -> None:
    """Record this node's index and its address on the route to another. Its host name often resolves to loopback."""
    address = LOOPBACK
    if len(addresses) > 1:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((addresses[0 if node else 1], 9))  # this sends nothing, and only looks up the route
            address = probe.getsockname()[0]
    os.environ.update({_ADDRESS_VARIABLE: address, _NODE_VARIABLE: str(node)})


def own_address(place: RankInfo) -> str:
    return LOOPBACK if place.cross_size == 1 else os.environ.get(_ADDRESS_VARIABLE) or socket.gethostname()


def own_node(spec: AttemptSpec) -> int:
    return int(os.environ.get(_NODE_VARIABLE, 0)) if spec.nodes else 0


def ranks_by_node(spec: AttemptSpec) -> list[int]:
    return [node.ranks for node in spec.nodes] or [spec.config.resources.ranks]


def places_on(node: int, counts: Sequence[int]) -> list[RankInfo]:
    first, local_size = sum(counts[:node]), counts[node]
    return [RankInfo(first + index, sum(counts), index, local_size, node, len(counts)) for index in range(local_size)]


def interface_variables(place: RankInfo) -> dict[str, str]:
    """Return the variables that keep one machine's ranks on loopback. Across machines, the user's choice stands."""
    address, interfaces = own_address(place), psutil.net_if_addrs().items()
    name = next((name for name, listed in interfaces if any(each.address == address for each in listed)), None)
    if place.cross_size == 1:
        return {"GLOO_SOCKET_IFNAME": name or "lo", "NCCL_SOCKET_IFNAME": f"={name or 'lo'}"}
    chosen = os.environ.get("GLOO_SOCKET_IFNAME", name)
    return {"GLOO_SOCKET_IFNAME": chosen} if chosen else {}


def announced(file: Path, text: str | None) -> str:
    """Publish `text` in the file and return it. Given None, wait for another process to publish it."""
    if text is not None:
        return write_once(file, text)
    while not exists_uncached(file):
        time.sleep(_POLL_SECONDS)
    return file.read_text()
