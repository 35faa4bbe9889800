"""Spares a save the tensors that have not changed. They get files of their own, which later saves hard-link.

There are two copies of each file, linked in turn, so that damage to a checkpoint never reaches the one before it.
A sample of each tensor says which are worth setting apart. Only the checksum of all its bytes lets a file be linked.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import xxhash

from harness.checkpoint.format.encoding import dtype_name
from harness.checkpoint.format.manifest import Chunk, FileEntry, Manifest
from harness.checkpoint.format.tensor_file import raw_bytes, spot_digest

SPARE = ".spare"  # ends the name of the second copy, in the checkpoint that wrote the first
_SMALLEST_TENSOR = 1 << 10
_SMALLEST_FILE = 1 << 19
_LEAST_SHARE = 0.1  # of the rank's bytes. Below it, checkpoints are better off sharing no file
_MOST_FILES = 32  # of all ranks together. One tensor that changes has only its own file rewritten
_BLOCK_BYTES = 1 << 22


@dataclass(frozen=True)
class TensorFile:
    entry: FileEntry
    chunks: dict[str, Chunk]
    dtypes: dict[str, str]


class Reuse:
    def __init__(self, rank: int, ranks: int) -> None:
        self._prefix = f"rank-{rank}.unchanged-"
        self._most_files = max(_MOST_FILES // ranks, 1)
        self._samples: dict[str, str] = {}
        self._restless: set[str] = set()  # they changed where the sample does not look
        self._folder: Path | None = None
        self._earlier: Sequence[Path] = ()
        self._files: dict[str, TensorFile] = {}

    def note_start(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._samples = _samples_of(tensors)

    def inherit(self, folder: Path, manifest: Manifest, others: Sequence[Path]) -> None:
        """From the checkpoint that a trial resumes. `others` may hold the second copies."""
        files = {
            name: TensorFile(each, {}, {}) for name, each in manifest.files.items() if name.startswith(self._prefix)
        }
        for tensor in manifest.tensors.values():
            for chunk in (chunk for chunk in tensor.chunks if chunk.file in files):
                files[chunk.file].chunks[chunk.key], files[chunk.file].dtypes[chunk.key] = chunk, tensor.dtype
        self._folder, self._earlier, self._files = folder, others, files

    def note_saved(self, folder: Path, files: Mapping[str, TensorFile]) -> None:
        self._folder, self._earlier = folder, [self._folder] if self._folder else []
        self._files = {name: each for name, each in files.items() if name.startswith(self._prefix)}

    def lacks_a_second_copy(self, name: str, file: TensorFile) -> bool:
        """Of a file that has just been written."""
        return name.startswith(self._prefix) and self._files.get(name) != file

    def link(self, tensors: Mapping[str, torch.Tensor], folder: Path) -> dict[str, TensorFile]:
        """Into `folder`, those of the last save's files that hold just what `tensors` do."""
        linked = {}
        for name, file in self._files.items():
            changed = {
                key for key in file.chunks if not _is_stored(tensors.get(key), file.chunks[key], file.dtypes[key])
            }
            self._restless |= changed & tensors.keys()
            if not changed and any(_is_intact(old, file) and link(old, folder / name) for old in self._copies(name)):
                linked[name] = file
        return linked

    def _copies(self, name: str) -> Iterator[Path]:
        """Those that the last checkpoint does not rest on."""
        assert self._folder is not None
        for path in (self._folder / f"{name}{SPARE}", *(folder / name for folder in self._earlier)):
            with contextlib.suppress(OSError):
                if not path.samefile(self._folder / name):
                    yield path

    def set_apart(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, list[str]]:
        """Of those that have to be written: new files, each with the names of tensors that seem not to change."""
        earlier, self._samples = self._samples, self._samples | _samples_of(tensors)
        still = [n for n in tensors if n in earlier and earlier[n] == self._samples[n] and n not in self._restless]
        size = sum(tensors[name].nbytes for name in still)
        if size < max(_SMALLEST_FILE, _LEAST_SHARE * sum(tensor.nbytes for tensor in tensors.values())):
            return {}
        groups = _in_groups(
            {name: tensors[name].nbytes for name in still}, max(size / self._most_files, _SMALLEST_FILE)
        )
        return {
            f"{self._prefix}{xxhash.xxh3_64_hexdigest(repr(names).encode())}.safetensors": names for names in groups
        }


def link(old: Path, new: Path) -> bool:
    try:
        os.link(old, new)
    except OSError:  # it has been deleted, or lies on another disk, or the disk has no links
        return False
    return True


def _samples_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    return {name: spot_digest(tensor) for name, tensor in tensors.items() if tensor.nbytes >= _SMALLEST_TENSOR}


def _in_groups(sizes: Mapping[str, int], least: float) -> Iterator[list[str]]:
    group, total = [], 0
    for name, size in sizes.items():
        group.append(name)
        if (total := total + size) >= least:
            yield group
            group, total = [], 0
    yield from [group] if group else []


def _is_stored(tensor: torch.Tensor | None, chunk: Chunk, dtype: str) -> bool:
    is_alike = tensor is not None and (dtype_name(tensor.dtype), list(tensor.shape)) == (dtype, chunk.shape)
    return is_alike and tensor is not None and xxhash.xxh3_64_hexdigest(raw_bytes(tensor)) == chunk.xxh3


def _is_intact(path: Path, file: TensorFile) -> bool:
    """Or its damage would pass into every later checkpoint."""
    spans = [
        (0, file.entry.head_size, file.entry.head_xxh3),
        *((c.start, c.size, c.xxh3) for c in file.chunks.values()),
    ]
    space = memoryview(bytearray(min(file.entry.size, _BLOCK_BYTES)))
    try:
        with path.open("rb", buffering=0) as stream:
            for start, size, checksum in spans:
                stream.seek(start)
                digest = xxhash.xxh3_64()
                while size and (count := stream.readinto(space[:size])):
                    digest.update(space[:count])
                    size -= count
                if digest.hexdigest() != checksum:
                    return False
        return path.stat().st_size == file.entry.size
    except OSError:
        return False
