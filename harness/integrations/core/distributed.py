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

from harness.files import exists_uncached
from harness.protocol.attempt_folder import AttemptFolder
from harness.ranks import RankInfo, Ranks
from harness.store.home import Home
from harness.training.distributed.network import own_address

_Value = TypeVar("_Value")
_log = logging.getLogger("harness")
_RETRY_SECONDS = 0.02
_SECONDS_UNTIL_A_HINT = 60
_HINT = "Rank 0 is still waiting for the others. Every rank has to call core.init() or make a DistributedContext."


class DistributedContext(Ranks):
    """Making one is a collective. Every rank talks to rank 0."""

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
            self._peers = [_call(_notice(), rank)] if rank else _answer(_notice(), host, size - 1)
            self.broadcast(None)  # the notice is gone, so the next context cannot take it for its own

    @classmethod
    def from_torch_distributed(cls, chief_ip: str | None = None) -> Self:
        return cls(**vars(RankInfo.from_environment()), chief_ip=chief_ip or os.environ.get("MASTER_ADDR"))

    from_deepspeed = from_torch_distributed  # whose launcher sets the same variables

    @classmethod
    def from_horovod(cls, hvd: Any, chief_ip: str | None = None) -> Self:
        return cls(**{name: getattr(hvd, name)() for name in vars(RankInfo())}, chief_ip=chief_ip)

    def gather(self, stuff: _Value, to: int = 0) -> list[_Value] | None:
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


def _notice() -> Path:
    """Where rank 0 leaves its address and a key."""
    if folder := AttemptFolder.of_this_process():
        return folder.path / "core-rendezvous"
    (standalone := Home.open().standalone).mkdir(exist_ok=True)
    return standalone / f"rendezvous-{os.environ.get('MASTER_PORT', os.getppid())}"


def _answer(notice: Path, host: str, callers: int) -> list[Connection]:
    key, peers = secrets.token_bytes(32), dict[int, Connection]()
    with Listener((host, 0), backlog=callers, authkey=key) as listener:
        draft = notice.with_suffix(".partial")
        draft.touch(0o600)
        draft.write_text(json.dumps([listener.address, key.hex()]))
        draft.rename(notice)
        waiting = threading.Timer(_SECONDS_UNTIL_A_HINT, _log.warning, [_HINT])
        waiting.daemon = True
        waiting.start()
        while len(peers) < callers:
            with contextlib.suppress(AuthenticationError, EOFError, ConnectionError):  # a stranger
                peer: Any = listener.accept()
                peers[_receive(peer)] = peer
    waiting.cancel()
    notice.unlink()
    return [peers[rank] for rank in sorted(peers)]


def _call(notice: Path, rank: int) -> Connection:
    while True:
        with contextlib.suppress(FileNotFoundError, ConnectionError, AuthenticationError):  # not there yet, or stale
            exists_uncached(notice)
            address, key = json.loads(notice.read_text())
            chief: Connection = Client(tuple(address), authkey=bytes.fromhex(key))
            _send(chief, rank)
            return chief
        time.sleep(_RETRY_SECONDS)
