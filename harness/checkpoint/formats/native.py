"""The checkpoints that `harness.checkpoint.writer` saves."""

import functools
import math
from pathlib import Path

import torch
import xxhash

from harness.checkpoint.containers.safe_pickle import parsing
from harness.checkpoint.deferred import Piece, StoredTensor, read_elements
from harness.checkpoint.encoding import Decoder, dtype_named
from harness.checkpoint.errors import DamagedCheckpoint
from harness.checkpoint.formats.source import Source
from harness.checkpoint.manifest import MANIFEST_FILE, Chunk, FileEntry, TensorEntry, parse_manifest
from harness.checkpoint.saved import Position, SavedState
from harness.checkpoint.tensor_file import raw_bytes

_WHAT = "part of a trial-harness checkpoint"


def detect(source: Source) -> bool:
    if source.first_of("rank-0.safetensors"):
        return True
    manifest = source.first_of(MANIFEST_FILE)
    return manifest is not None and b'"trial-harness"' in manifest.read_bytes()


def read(source: Source) -> SavedState:
    folder = source.path
    with parsing(folder / MANIFEST_FILE, _WHAT):
        manifest = parse_manifest((folder / MANIFEST_FILE).read_bytes(), folder / MANIFEST_FILE)
        for name, entry in manifest.files.items():
            _check_file(folder / name, entry)
        decoder = Decoder({name: _tensor(folder, name, entry) for name, entry in manifest.tensors.items()})
        parts = {name: decoder.decode(tree) for name, tree in (manifest.state | manifest.rank_state[0]).items()}
    position = Position(manifest.progress.batches, f"{MANIFEST_FILE}: progress")
    return SavedState(folder, "trial-harness", parts=parts, position=position, manifest=manifest)


def _check_file(path: Path, entry: FileEntry) -> None:
    if (size := path.stat().st_size) != entry.size:
        raise DamagedCheckpoint(path, f"has {size:,} bytes and should have {entry.size:,}")
    with path.open("rb") as file:
        if xxhash.xxh3_64_hexdigest(file.read(min(entry.head_size, size))) != entry.head_xxh3:
            raise DamagedCheckpoint(path, "does not match its checksum")


def _tensor(folder: Path, name: str, entry: TensorEntry) -> StoredTensor:
    dtype = dtype_named(entry.dtype)
    if any(chunk.size != math.prod(chunk.shape) * dtype.itemsize for chunk in entry.chunks):
        raise ValueError(f"{name} has a size that its shape denies")
    pieces = [Piece(chunk.offsets, functools.partial(_read_chunk, folder, chunk, dtype)) for chunk in entry.chunks]
    return StoredTensor(dtype, tuple(entry.shape), pieces, entry.device == "cpu", entry.dim_order)


def _read_chunk(folder: Path, chunk: Chunk, dtype: torch.dtype) -> torch.Tensor:
    with parsing(folder / chunk.file, _WHAT):
        tensor = read_elements(folder / chunk.file, chunk.start, dtype, chunk.shape)
    if xxhash.xxh3_64_hexdigest(raw_bytes(tensor)) != chunk.xxh3:
        raise DamagedCheckpoint(folder / chunk.file, f"does not match its checksum in {chunk.key}")
    return tensor
