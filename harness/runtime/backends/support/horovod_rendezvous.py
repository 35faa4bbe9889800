"""What `hvd.init()` needs to find the other ranks. Horovod's own launcher would listen on every interface."""

import dataclasses
import os
import threading

from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

from harness.ranks import Place
from harness.runtime.ranks.network import LOOPBACK, loopback_interface

_A_WEEK = 7 * 24 * 3600  # the supervisor tells when ranks hang


def serve() -> int:
    """Returns the port."""
    server = RendezvousHTTPServer((LOOPBACK, 0), RendezvousHandler, verbose=0)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    return int(server.server_port)


def variables(place: Place, port: int) -> dict[str, str]:
    return {f"HOROVOD_{name.upper()}": str(value) for name, value in dataclasses.asdict(place).items()} | {
        "HOROVOD_LOG_LEVEL": os.environ.get("HOROVOD_LOG_LEVEL", "fatal"),  # or each rank reports the death of another
        "HOROVOD_HOSTNAME": "localhost",
        "HOROVOD_CONTROLLER": "gloo",
        "HOROVOD_CPU_OPERATIONS": "gloo",
        "HOROVOD_GLOO_IFACE": loopback_interface(),
        "HOROVOD_GLOO_RENDEZVOUS_ADDR": LOOPBACK,
        "HOROVOD_GLOO_RENDEZVOUS_PORT": str(port),
        "HOROVOD_GLOO_TIMEOUT_SECONDS": str(_A_WEEK),
    }
