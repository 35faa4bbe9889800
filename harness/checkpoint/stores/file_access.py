"""How a rank reaches a checkpoint's files: directly, unless a subclass asks another rank."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from harness.checkpoint.errors import DamagedCheckpoint
from harness.system.files import write_durably


class FileAccess:
    is_direct = True

    def size(self, path: Path) -> int:
        return path.stat().st_size

    def read_into(self, path: Path, start: int, space: memoryview) -> None:
        with path.open("rb", buffering=0) as file:
            file.seek(start)
            while space:
                if not (count := file.readinto(space)):
                    raise DamagedCheckpoint(path, "was cut short while it was being read")
                space = space[count:]

    def write(self, path: Path, pieces: Iterable[bytes | memoryview]) -> None:
        write_durably(path, pieces)

    def reading(self) -> contextlib.AbstractContextManager[None]:
        """Return the context that every rank enters around all of its reads."""
        return contextlib.nullcontext()

    def finish_writing(self) -> None:
        """End a save's writes. Every rank calls this."""

    def read_bytes(self, path: Path, start: int, size: int) -> bytes:
        space = bytearray(size)
        self.read_into(path, start, memoryview(space))
        return bytes(space)

    def read_elements(
        self, path: Path, start: int, dtype: torch.dtype, shape: Sequence[int], rows: range | None = None
    ) -> torch.Tensor:
        """Read a row-major tensor, or some of its rows. The caller has checked that the file is long enough."""
        if rows is not None:
            start += rows.start * math.prod(shape[1:]) * dtype.itemsize
            shape = [len(rows), *shape[1:]]
        if not math.prod(shape):
            return torch.empty(tuple(shape), dtype=dtype, device="cpu")
        raw = torch.empty(math.prod(shape) * dtype.itemsize, dtype=torch.uint8, device="cpu")
        self.read_into(path, start, raw.numpy().data)
        return raw.view(dtype).view(tuple(shape))


DIRECT = FileAccess()
