"""Reads the checkpoints that `harness.checkpoint.writer` saves."""

import math
import mmap
from pathlib import Path
from typing import Any, BinaryIO

import torch
import xxhash

from harness.checkpoint.encoding import Decoder, References, dtype_named
from harness.checkpoint.errors import CheckpointError, DamagedCheckpoint, StorageError
from harness.checkpoint.manifest import MANIFEST_FILE, Chunk, parse_manifest
from harness.errors import cause_of

_BLOCK_BYTES = 1 << 20
# `load_state_dict` copies these into the live tensors, so a view of the file will do.
_BORROWED_PARTS = "models/"


class NativeCheckpoint:
    """A checkpoint whose every byte was checked on opening. Tensors are read when their part is."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._mapped: dict[str, mmap.mmap] = {}
        if not path.exists():
            raise DamagedCheckpoint(path, "does not exist")
        if not path.is_dir():
            raise DamagedCheckpoint(path, f"is a file, and a checkpoint is a folder with a {MANIFEST_FILE}")
        try:
            self.manifest = parse_manifest((path / MANIFEST_FILE).read_bytes(), path / MANIFEST_FILE)
            self._verify()
        except FileNotFoundError as error:
            raise DamagedCheckpoint(Path(error.filename), "is missing") from None
        except OSError as error:
            # Not damage: falling back to an older checkpoint would give up a good one.
            raise StorageError(f"Cannot read {error.filename or path}: {cause_of(error)}.") from None
        self._parts = self.manifest.state | self.manifest.rank_state[0]

    @property
    def part_names(self) -> list[str]:
        return list(self._parts)

    def read_part(self, name: str, device: torch.device, references: References, trust_pickle: bool) -> Any:
        """A part's state. Tensors that were on an accelerator go to `device`."""

        def read_tensor(key: str) -> torch.Tensor:
            chunks = self.manifest.tensors[key].chunks
            if name.startswith(_BORROWED_PARTS) and len(chunks) == 1:
                return self._view(key, chunks[0])
            return self._assemble(key, device)

        try:
            return Decoder(read_tensor, references, trust_pickle).decode(self._parts[name])
        except KeyError as error:
            raise CheckpointError(f"{self.path / MANIFEST_FILE} is inconsistent: {name} needs {error}.") from None

    def _verify(self) -> None:
        spans = {
            name: [(0, file.head_size, file.head_xxh3, "its header")] for name, file in self.manifest.files.items()
        }
        for name, tensor in self.manifest.tensors.items():
            for chunk in tensor.chunks:
                if chunk.size != math.prod(chunk.shape) * dtype_named(tensor.dtype).itemsize:
                    raise DamagedCheckpoint(self.path / MANIFEST_FILE, f"gives {name} a size that its shape denies")
                spans[chunk.file].append((chunk.start, chunk.size, chunk.xxh3, name))
        for name, entry in self.manifest.files.items():
            path = self.path / name
            if (size := path.stat().st_size) != entry.size:
                raise DamagedCheckpoint(path, f"has {size:,} bytes and should have {entry.size:,}")
            with path.open("rb") as file:
                for start, length, expected, label in sorted(spans[name]):
                    if _digest(file, start, length) != expected:
                        where = "" if length == size else f" in {label}"
                        raise DamagedCheckpoint(path, f"does not match its checksum{where}")

    def _assemble(self, key: str, device: torch.device) -> torch.Tensor:
        entry = self.manifest.tensors[key]
        whole = torch.empty_permuted(
            entry.shape,
            entry.dim_order or list(range(len(entry.shape))),
            dtype=dtype_named(entry.dtype),
            device="cpu" if entry.device == "cpu" else device,
        )
        for chunk in entry.chunks:
            box = tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.shape, strict=True))
            whole[box].copy_(self._view(key, chunk))
        return whole

    def _view(self, key: str, chunk: Chunk) -> torch.Tensor:
        dtype = dtype_named(self.manifest.tensors[key].dtype)
        if chunk.size == 0:
            return torch.empty(chunk.shape, dtype=dtype, device="cpu")
        if chunk.file not in self._mapped:
            with (self.path / chunk.file).open("rb") as file:
                # Copy-on-write, so a hook that edits a tensor never edits the checkpoint.
                self._mapped[chunk.file] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        count = math.prod(chunk.shape)
        return torch.frombuffer(self._mapped[chunk.file], dtype=dtype, count=count, offset=chunk.start).view(
            chunk.shape
        )


def _digest(file: BinaryIO, start: int, length: int) -> str:
    digest = xxhash.xxh3_64()
    file.seek(start)
    while length and (block := file.read(min(length, _BLOCK_BYTES))):
        digest.update(block)
        length -= len(block)
    return digest.hexdigest()
