"""Implements `save_on_rank`: the other ranks read and write files through the one that can reach the storage."""

import collections
import contextlib
import pickle
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from pathlib import Path
from threading import Lock, Thread
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from harness.checkpoint.errors import DamagedCheckpoint
from harness.checkpoint.stores.file_access import DIRECT, FileAccess

_BLOCK_BYTES = 1 << 22  # the most that the serving rank holds of another's state
_FIRST, _REST = 0, 1  # tags, so that waiting for any rank's request never takes a piece of another message


class RelayedAccess(FileAccess):
    def __init__(self, group: Any, server: int) -> None:
        self._group = group
        self._server = server
        self._asking = Lock()  # Several threads read, and the answers come in turn.
        self.is_direct = dist.get_rank() == server

    def size(self, path: Path) -> int:
        with self._asking:
            return DIRECT.size(path) if self.is_direct else int(self._ask("size", path))

    def read_into(self, path: Path, start: int, space: memoryview) -> None:
        if self.is_direct:
            DIRECT.read_into(path, start, space)
            return
        for done in range(0, len(space), _BLOCK_BYTES):
            block = space[done : done + _BLOCK_BYTES]
            with self._asking:
                self._ask("read", path, start + done, len(block))
                dist.recv(torch.frombuffer(block, dtype=torch.uint8), self._server, self._group, _REST)

    def write(self, path: Path, pieces: Iterable[bytes | memoryview]) -> None:
        if self.is_direct:
            DIRECT.write(path, pieces)
            return
        self._send(self._server, ("write", path), _FIRST)
        for piece in pieces:
            for done in range(0, len(piece), _BLOCK_BYTES):
                self._send_bytes(self._server, memoryview(piece)[done : done + _BLOCK_BYTES], _REST)
        self._send_bytes(self._server, b"", _REST)

    def finish_writing(self) -> None:
        if self.is_direct:
            self._serve()
        else:
            self._send(self._server, ("done",), _FIRST)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        if not self.is_direct:
            yield
            self._send(self._server, ("done",), _FIRST)
            return
        served: Future[None] = Future()

        def serve() -> None:
            try:
                served.set_result(self._serve())  # type: ignore[func-returns-value]
            except BaseException as error:
                served.set_exception(error)

        Thread(target=serve, name="storage-relay", daemon=True).start()  # a failing rank must not wait for it
        yield
        served.result()

    def _ask(self, *request: Any) -> Any:
        self._send(self._server, request, _FIRST)
        answer = pickle.loads(self._receive_bytes(self._server, _REST)[1])
        if isinstance(answer, OSError):
            raise answer
        return answer

    def _serve(self) -> None:
        """Serve requests until every other rank is done, and only then raise the error of a write that failed."""
        clients_left, errors = dist.get_world_size() - 1, []
        while clients_left:
            client, raw = self._receive_bytes(None, _FIRST)
            kind, *arguments = pickle.loads(raw)
            if kind == "done":
                clients_left -= 1
            elif kind == "write":
                blocks = self._blocks_from(client)
                try:
                    DIRECT.write(arguments[0], blocks)
                except OSError as error:
                    errors.append(error)
                    collections.deque(blocks, maxlen=0)  # The client sends the rest all the same.
            else:
                self._answer(client, kind, *arguments)
        if errors:
            raise errors[0]

    def _answer(self, client: int, kind: str, path: Path, start: int = 0, size: int = 0) -> None:
        block = bytearray(size)
        try:
            if kind == "size":
                return self._send(client, DIRECT.size(path), _REST)
            DIRECT.read_into(path, start, memoryview(block))
        except (OSError, DamagedCheckpoint) as error:
            return self._send(client, error if isinstance(error, OSError) else OSError("it has shrunk"), _REST)
        self._send(client, None, _REST)
        dist.send(torch.frombuffer(block, dtype=torch.uint8), client, self._group, _REST)
        return None

    def _blocks_from(self, client: int) -> Iterator[memoryview]:
        while block := self._receive_bytes(client, _REST)[1]:
            yield block

    def _send(self, rank: int, message: object, tag: int) -> None:
        self._send_bytes(rank, pickle.dumps(message), tag)

    def _send_bytes(self, rank: int, raw: bytes | memoryview, tag: int) -> None:
        dist.send(torch.tensor([len(raw)], device="cpu"), rank, self._group, tag)
        if raw:
            writable = np.require(np.frombuffer(raw, np.uint8), requirements="W")
            dist.send(torch.from_numpy(writable), rank, self._group, _REST)

    def _receive_bytes(self, rank: int | None, tag: int) -> tuple[int, memoryview]:
        size = torch.zeros(1, dtype=torch.int64, device="cpu")
        sender = dist.recv(size, rank, self._group, tag)
        raw = torch.empty(int(size), dtype=torch.uint8, device="cpu")
        if raw.numel():
            dist.recv(raw, sender, self._group, _REST)
        return sender, raw.numpy().data
