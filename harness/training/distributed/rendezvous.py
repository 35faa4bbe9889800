"""The torch.distributed store through which a trial's ranks find each other."""

import socket
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from torch.distributed import FileStore, PrefixStore, Store, TCPStore, rendezvous  # type: ignore[attr-defined]

from harness.ranks import RankInfo
from harness.training.distributed.network import announced, own_address
from trial_api._runtime import torch_internals

_CONNECTING = timedelta(minutes=10)


def file_store(path: Path) -> Store:
    return FileStore(str(path), -1)


def served_store(host: str) -> TCPStore:
    """Serve a store at a free port of `host`. Left to itself, torch would listen on every interface."""
    listener = socket.create_server((host, 0), backlog=socket.SOMAXCONN)
    address, port = listener.getsockname()
    return TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def network_store(notice: Path, place: RankInfo) -> Store:
    """Return a TCP store for tasks on a cluster, whose shared disk may be slow and may lack locks."""
    served = None if place.rank else served_store(own_address(place))
    host, port = announced(notice, f"{served.host} {served.port}" if served else None).split()
    return served or TCPStore(host, int(port), timeout=_CONNECTING)


def launchers_store() -> Store:
    """Return the store of torchrun, or of whichever launcher has started the ranks."""
    if dist.is_initialized():
        return PrefixStore("harness", torch_internals.default_store())
    return PrefixStore("harness", next(rendezvous("env://"))[0])
