"""Reads the checkpoints that `harness.checkpoint.write.writer` saves."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash

from harness.checkpoint.errors import DamagedCheckpoint
from harness.checkpoint.foreign.file_readers.safe_pickle import parsing
from harness.checkpoint.foreign.source import Source
from harness.checkpoint.format.encoding import Decoder, dtype_named
from harness.checkpoint.format.lazy_tensor import Piece, StoredTensor
from harness.checkpoint.format.manifest import MANIFEST_FILE, Chunk, FileEntry, TensorEntry, parse_manifest
from harness.checkpoint.format.saved_state import SavedPosition, SavedState
from harness.checkpoint.format.tensor_file import raw_bytes
from harness.checkpoint.stores.file_access import FileAccess

_WHAT = "part of a trial-harness checkpoint"
_BLOCK_BYTES = 1 << 22


def detect(source: Source) -> bool:
    if source.first_of("rank-0.safetensors"):
        return True
    manifest = source.first_of(MANIFEST_FILE)
    return manifest is not None and b'"trial-harness"' in manifest.read_bytes()


def read(source: Source) -> SavedState:
    folder, files = source.path, source.files
    index = folder / MANIFEST_FILE
    with parsing(index, _WHAT):
        manifest = parse_manifest(files.read_bytes(index, 0, files.size(index)), index)
        for name, entry in manifest.files.items():
            _check_file(files, folder / name, entry)
        tensors = {name: _tensor(source, name, entry) for name, entry in manifest.tensors.items()}

    def decode(trees: dict[str, Any]) -> dict[str, Any]:
        with parsing(index, _WHAT):
            return {name: Decoder(tensors).decode(tree) for name, tree in trees.items()}

    return SavedState(
        folder,
        "trial-harness",
        parts=decode(manifest.state | manifest.rank_state[0]),
        position=SavedPosition(manifest.progress.batches, f"{MANIFEST_FILE}: progress"),
        manifest=manifest,
        hyperparameters=manifest.hyperparameters,
        own_parts=[functools.partial(decode, trees) for trees in manifest.rank_state],
        indexed_tensors=list(tensors.values()),
    )


def _check_file(files: FileAccess, path: Path, entry: FileEntry) -> None:
    if (size := files.size(path)) != entry.size:
        raise DamagedCheckpoint(path, f"has {size:,} bytes and should have {entry.size:,}")
    if xxhash.xxh3_64_hexdigest(files.read_bytes(path, 0, min(entry.head_size, size))) != entry.head_xxh3:
        raise DamagedCheckpoint(path, "does not match its checksum")


def _tensor(source: Source, name: str, entry: TensorEntry) -> StoredTensor:
    dtype = dtype_named(entry.dtype)
    if any(chunk.size != math.prod(chunk.shape) * dtype.itemsize for chunk in entry.chunks):
        raise ValueError(f"{name} has a size that its shape denies")
    pieces = []
    for chunk in entry.chunks:
        reader = _ChunkReader(source.files, source.path / chunk.file, chunk, dtype)
        pieces.append(Piece(chunk.offsets, chunk.shape, reader.read, reader.read, reader.check, reader.fill))
    return StoredTensor(dtype, tuple(entry.shape), pieces, entry.device == "cpu", entry.dim_order, entry.sharding)


@dataclass(frozen=True)
class _ChunkReader:
    files: FileAccess
    path: Path
    chunk: Chunk
    dtype: torch.dtype

    def read(self, rows: range | None = None) -> torch.Tensor:
        with parsing(self.path, _WHAT):
            tensor = self.files.read_elements(self.path, self.chunk.start, self.dtype, self.chunk.shape, rows)
        if rows is None:
            self._compare(xxhash.xxh3_64_hexdigest(raw_bytes(tensor)))
        return tensor

    def fill(self, space: memoryview) -> None:
        with parsing(self.path, _WHAT):
            self.files.read_into(self.path, self.chunk.start, space)
        self._compare(xxhash.xxh3_64_hexdigest(space))

    def check(self) -> None:
        digest, space = xxhash.xxh3_64(), memoryview(bytearray(min(self.chunk.size, _BLOCK_BYTES)))
        with parsing(self.path, _WHAT):
            for done in range(0, self.chunk.size, _BLOCK_BYTES):
                block = space[: self.chunk.size - done]
                self.files.read_into(self.path, self.chunk.start + done, block)
                digest.update(block)
        self._compare(digest.hexdigest())

    def _compare(self, digest: str) -> None:
        if digest != self.chunk.xxh3:
            raise DamagedCheckpoint(self.path, f"does not match its checksum in {self.chunk.key}")
