"""Collectives of picklable objects among processes that any launcher has started. They need no torch."""

import contextlib
import json
import logging
import os
import pickle
import secrets
import threading
import time
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import Any, Self, TypeVar

from harness.protocol.attempt_folder import AttemptFolder
from harness.ranks import RankInfo, Ranks
from harness.store.home import Home
from harness.system.files import replace_durably, uncached
from harness.training.distributed.network import own_address

_Value = TypeVar("_Value")
_log = logging.getLogger("harness")
_RETRY_SECONDS = 0.02
_SECONDS_UNTIL_A_HINT = 60
_HINT = "Rank 0 is still waiting for the others. Every rank has to call core.init() or make a DistributedContext."


class DistributedContext(Ranks):
    """Exchanges objects among the ranks, through rank 0. Every rank must construct one at the same point."""

    def __init__(
        self,
        *,
        rank: int,
        size: int,
        local_rank: int,
        local_size: int,
        cross_rank: int,
        cross_size: int,
        chief_ip: str | None = None,
    ) -> None:
        if not (0 <= rank < size and 0 <= local_rank < local_size and 0 <= cross_rank < cross_size):
            raise ValueError(
                f"Each rank must be below its size, got rank {rank} of {size}, local_rank {local_rank} of "
                f"{local_size} and cross_rank {cross_rank} of {cross_size}."
            )
        super().__init__(RankInfo(rank, size, local_rank, local_size, cross_rank, cross_size))
        self._peers: list[Connection] = []
        if size > 1:
            is_in_an_experiment = AttemptFolder.of_this_process() is not None
            host = (
                chief_ip if chief_ip and cross_size > 1 and not is_in_an_experiment else own_address(RankInfo.of(self))
            )
            self._peers = [_connect(_address_file(), rank)] if rank else _accept_ranks(_address_file(), host, size - 1)
            self.broadcast(None)  # Wait until rank 0 has removed its address file, or a later context could read it.

    @classmethod
    def from_torch_distributed(cls, chief_ip: str | None = None) -> Self:
        return cls(**vars(RankInfo.from_environment()), chief_ip=chief_ip or os.environ.get("MASTER_ADDR"))

    from_deepspeed = from_torch_distributed  # DeepSpeed's launcher sets the same variables as torchrun.

    @classmethod
    def from_horovod(cls, hvd: Any, chief_ip: str | None = None) -> Self:
        return cls(**{name: getattr(hvd, name)() for name in vars(RankInfo())}, chief_ip=chief_ip)

    def gather(self, stuff: _Value, to: int = 0) -> list[_Value] | None:
        if to != 0:
            everyones = self.allgather(stuff)
            return everyones if self.rank == to else None
        if self.rank:
            _send(self._peers[0], stuff)
            return None
        return [stuff, *map(_receive, self._peers)]

    def allgather(self, stuff: _Value) -> list[_Value]:
        return self.broadcast(self.gather(stuff) or [])

    def broadcast(self, stuff: _Value) -> _Value:
        if self.rank:
            received: _Value = _receive(self._peers[0])
            return received
        for peer in self._peers:
            _send(peer, stuff)
        return stuff

    def close(self) -> None:
        for peer in self._peers:
            peer.close()


class DummyDistributedContext(DistributedContext):
    def __init__(self) -> None:
        super().__init__(**vars(RankInfo()))


def _send(peer: Connection, stuff: object) -> None:
    peer.send_bytes(pickle.dumps(stuff))  # multiprocessing's own pickler would send a tensor as shared memory


def _receive(peer: Connection) -> Any:
    try:
        return pickle.loads(peer.recv_bytes())
    except EOFError:
        raise RuntimeError("Connection closed by peer: another rank has ended.") from None


def _address_file() -> Path:
    """Return the file in which rank 0 leaves its address and an authentication key."""
    if folder := AttemptFolder.of_this_process():
        return folder.path / "core-rendezvous"
    (standalone := Home.open().standalone).mkdir(exist_ok=True)
    return standalone / f"rendezvous-{os.environ.get('MASTER_PORT', os.getppid())}"


def _accept_ranks(address_file: Path, host: str, callers: int) -> list[Connection]:
    key, peers = secrets.token_bytes(32), dict[int, Connection]()
    with Listener((host, 0), backlog=callers, authkey=key) as listener:
        replace_durably(address_file, json.dumps([listener.address, key.hex()]))
        waiting = threading.Timer(_SECONDS_UNTIL_A_HINT, _log.warning, [_HINT])
        waiting.daemon = True
        waiting.start()
        while len(peers) < callers:
            with contextlib.suppress(AuthenticationError, EOFError, ConnectionError):  # Ignore unknown callers.
                peer: Any = listener.accept()
                peers[_receive(peer)] = peer
    waiting.cancel()
    address_file.unlink()
    return [peers[rank] for rank in sorted(peers)]


def _connect(address_file: Path, rank: int) -> Connection:
    while True:
        with contextlib.suppress(FileNotFoundError, ConnectionError, AuthenticationError):  # Retry if absent or stale.
            address, key = json.loads(uncached(address_file).read_text())
            chief: Connection = Client(tuple(address), authkey=bytes.fromhex(key))
            _send(chief, rank)
            return chief
        time.sleep(_RETRY_SECONDS)
