"""Reads the checkpoints that `harness.checkpoint.write.writer` saves."""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash

from harness.checkpoint.errors import DamagedCheckpoint
from harness.checkpoint.foreign.file_readers.safe_pickle import parsing
from harness.checkpoint.foreign.source import Source
from harness.checkpoint.format.boxes import Box, overlap, tiles
from harness.checkpoint.format.encoding import Decoder, dtype_named
from harness.checkpoint.format.file_names import MANIFEST_FILE
from harness.checkpoint.format.lazy_tensor import Piece, StoredTensor
from harness.checkpoint.format.manifest import Chunk, FileEntry, TensorEntry, TensorLayout, chunks_of, parse_manifest
from harness.checkpoint.format.rank_index import RankIndex, index_file, own_chunks, read_index, writer_of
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
    checkpoint = _Checkpoint(source)
    manifest = checkpoint.manifest
    return SavedState(
        source.path,
        "trial-harness",
        parts=checkpoint.decode(manifest.state, checkpoint.tensors) | checkpoint.own_parts(0),
        position=SavedPosition(manifest.progress.batches, f"{MANIFEST_FILE}: progress"),
        manifest=manifest,
        hyperparameters=manifest.hyperparameters,
        own_parts=[functools.partial(checkpoint.own_parts, rank) for rank in range(manifest.ranks)],
        pieces_to_verify=checkpoint.share_of_pieces,
    )


class _Checkpoint:
    """A checkpoint as one of the source's ranks sees it. Another rank's index is read only when it is needed.

    The saved ranks' files are dealt out among the reading ranks, and each verifies its share. With as many ranks as
    saved it, that is what the rank reads anyway.
    """

    def __init__(self, source: Source) -> None:
        self._folder, self._files, self._place = source.path, source.files, source.ranks
        self._indexes: dict[int, RankIndex] = {}
        self._own_tensors: dict[int, dict[str, StoredTensor]] = {}
        self._verified: set[tuple[str, int, int, str]] = set()
        self._manifest_path = path = self._folder / MANIFEST_FILE
        with parsing(path, _WHAT):
            self.manifest = manifest = parse_manifest(self._read_file(path), path)
            self._share = range(self._place.rank, manifest.ranks, self._place.size)
            for name, entry in manifest.files.items():
                if self._is_in_the_share(name):
                    self._check_file(self._folder / name, entry)
            self.tensors = {name: self._whole(entry) for name, entry in manifest.tensors.items()}
            self.tensors |= {name: self._sharded(name, layout) for name, layout in manifest.sharded.items()}
        for rank in self._share:
            self._index(rank)

    def decode(self, trees: dict[str, Any], tensors: Mapping[str, StoredTensor]) -> dict[str, Any]:
        with parsing(self._manifest_path, _WHAT):
            return {name: Decoder(tensors).decode(tree) for name, tree in trees.items()}

    def own_parts(self, rank: int) -> dict[str, Any]:
        index = self._index(rank)
        if rank not in self._own_tensors:
            with parsing(self._folder / index_file(rank), _WHAT):
                duplicates = {name: self.manifest.tensors[other] for name, other in index.duplicates.items()}
                self._own_tensors[rank] = {name: self._whole(e) for name, e in (index.tensors | duplicates).items()}
        return self.decode(index.state, collections.ChainMap(self._own_tensors[rank], self.tensors))

    def share_of_pieces(self) -> list[Piece]:
        """Return the pieces in this rank's share that no read has verified yet."""
        chunks = [
            (dtype, chunk) for dtype, chunk in chunks_of(self.manifest.tensors) if self._is_in_the_share(chunk.file)
        ]
        chunks += [each for rank in self._share for each in own_chunks(self.manifest, self._index(rank))]
        with parsing(self._manifest_path, _WHAT):
            return [self._piece(dtype, chunk) for dtype, chunk in chunks if _identity(chunk) not in self._verified]

    def _shards_in(self, name: str, box: Box) -> list[Piece]:
        """Return the shards of a tensor that make up the box, from as few indexes as will do."""
        layout, found = self.manifest.sharded[name], {}
        missing = math.prod(box[1])
        for rank in self._ranks_by_nearness():
            if missing <= 0:
                break
            chunk = self._index(rank).shards.get(name)
            with parsing(self._folder / index_file(rank), _WHAT):
                if (
                    chunk
                    and tuple(chunk.offsets) not in found
                    and (meeting := overlap((chunk.offsets, chunk.shape), box))
                ):
                    found[tuple(chunk.offsets)] = self._piece(layout.dtype, chunk), meeting[1]
                    missing -= math.prod(span.stop - span.start for span in meeting[1])
        covered = [
            ([span.start for span in spans], [span.stop - span.start for span in spans]) for _, spans in found.values()
        ]
        if not tiles(box[1], covered):
            raise DamagedCheckpoint(self._manifest_path, f"has shards of {name} that do not make up its shape")
        return [piece for piece, _ in found.values()]

    def _ranks_by_nearness(self) -> Iterator[int]:
        """Yield the saved ranks, outwards from the one whose shards would lie where this rank's do."""
        count = self.manifest.ranks
        nearest = self._place.rank * count // self._place.size
        for distance in range(count):
            yield from (rank for rank in (nearest + distance, nearest - distance - 1) if 0 <= rank < count)

    def _is_in_the_share(self, file: str) -> bool:
        return writer_of(file) % self._place.size == self._place.rank

    def _index(self, rank: int) -> RankIndex:
        if rank not in self._indexes:
            with parsing(self._folder / index_file(rank), _WHAT):
                self._indexes[rank] = read_index(self._folder, self.manifest, rank, self._read_file)
        return self._indexes[rank]

    def _read_file(self, path: Path) -> bytes:
        return self._files.read_bytes(path, 0, self._files.size(path))

    def _check_file(self, path: Path, entry: FileEntry) -> None:
        if (size := self._files.size(path)) != entry.size:
            raise DamagedCheckpoint(path, f"has {size:,} bytes and should have {entry.size:,}")
        if xxhash.xxh3_64_hexdigest(self._files.read_bytes(path, 0, min(entry.head_size, size))) != entry.head_xxh3:
            raise DamagedCheckpoint(path, "does not match its checksum")

    def _whole(self, entry: TensorEntry) -> StoredTensor:
        return _stored(entry, [self._piece(entry.dtype, chunk) for chunk in entry.chunks])

    def _sharded(self, name: str, layout: TensorLayout) -> StoredTensor:
        return _stored(layout, [], functools.partial(self._shards_in, name))

    def _piece(self, dtype: str, chunk: Chunk) -> Piece:
        reader = _ChunkReader(self._files, self._folder / chunk.file, chunk, dtype_named(dtype), self._verified)
        if chunk.size != math.prod(chunk.shape) * reader.dtype.itemsize:
            raise ValueError(f"{chunk.key} has a size that its shape denies")
        return Piece(chunk.offsets, chunk.shape, reader.read, reader.read, reader.check, reader.fill)


def _stored(
    layout: TensorLayout, pieces: list[Piece], find: Callable[[Box], list[Piece]] | None = None
) -> StoredTensor:
    dtype, was_on_cpu = dtype_named(layout.dtype), layout.device == "cpu"
    return StoredTensor(dtype, tuple(layout.shape), pieces, was_on_cpu, layout.dim_order, layout.sharding, find)


def _identity(chunk: Chunk) -> tuple[str, int, int, str]:
    return chunk.file, chunk.start, chunk.size, chunk.xxh3


@dataclass(frozen=True)
class _ChunkReader:
    files: FileAccess
    path: Path
    chunk: Chunk
    dtype: torch.dtype
    verified: set[tuple[str, int, int, str]]  # all the checkpoint's chunks that have matched their checksums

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
        self.verified.add(_identity(self.chunk))
