"""What `hvd.init()` needs to find the other ranks. Horovod's own launcher would listen on every interface."""

import dataclasses
import os
import threading
from collections.abc import Sequence

from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

from harness.ranks import RankInfo
from harness.training.distributed.network import interface_variables, own_address

_A_WEEK = 7 * 24 * 3600  # the supervisor detects hanging ranks


def serve(place: RankInfo) -> str:
    """Start the rendezvous server, and return its address and port, separated by a space."""
    server = RendezvousHTTPServer((own_address(place), 0), RendezvousHandler, verbose=0)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    return f"{own_address(place)} {server.server_port}"


def variables(place: RankInfo, ranks_by_node: Sequence[int], server: str) -> dict[str, str]:
    # For Horovod, `cross` counts only the nodes that have a rank with this local one.
    across = [node for node, ranks in enumerate(ranks_by_node) if ranks > place.local_rank]
    numbers = dataclasses.asdict(place) | {"cross_rank": across.index(place.cross_rank), "cross_size": len(across)}
    address, port = server.split()
    return {f"HOROVOD_{name.upper()}": str(value) for name, value in numbers.items()} | {
        "HOROVOD_LOG_LEVEL": os.environ.get("HOROVOD_LOG_LEVEL", "fatal"),  # quiet about the deaths of other ranks
        "HOROVOD_HOSTNAME": own_address(place),
        "HOROVOD_CONTROLLER": "gloo",
        "HOROVOD_CPU_OPERATIONS": "gloo",
        "HOROVOD_GLOO_IFACE": interface_variables(place).get("GLOO_SOCKET_IFNAME", "").partition(",")[0],
        "HOROVOD_GLOO_RENDEZVOUS_ADDR": address,
        "HOROVOD_GLOO_RENDEZVOUS_PORT": port,
        "HOROVOD_GLOO_TIMEOUT_SECONDS": str(_A_WEEK),
    }
