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
from harness.checkpoint.format.integrity import fault_in_file
from harness.checkpoint.format.manifest import Chunk, FileEntry, Manifest, chunks_of
from harness.checkpoint.format.rank_index import own_chunks, read_index
from harness.checkpoint.format.tensor_file import raw_bytes, spot_digest

SPARE = ".spare"  # ends the name of the second copy, in the checkpoint that wrote the first
_SMALLEST_TENSOR = 1 << 10
_SMALLEST_FILE = 1 << 19
_LEAST_SHARE = 0.1  # of the rank's bytes. Below it, checkpoints are better off sharing no file
_MOST_FILES = 32  # of all ranks together. One tensor that changes has only its own file rewritten


@dataclass(frozen=True)
class TensorFile:
    entry: FileEntry
    chunks: dict[str, Chunk]
    dtypes: dict[str, str]

    def holds(self, key: str, tensor: torch.Tensor) -> bool:
        is_alike = (dtype_name(tensor.dtype), list(tensor.shape)) == (self.dtypes[key], self.chunks[key].shape)
        return is_alike and xxhash.xxh3_64_hexdigest(raw_bytes(tensor)) == self.chunks[key].xxh3


class FileReuse:
    def __init__(self, rank: int, ranks: int) -> None:
        self._rank = rank
        self._prefix = f"rank-{rank}.unchanged-"
        self._most_files = max(_MOST_FILES // ranks, 1)
        self._samples: dict[str, str] = {}
        self._volatile: set[str] = set()  # tensors that changed where the sample does not look
        self._folder: Path | None = None
        self._earlier: Sequence[Path] = ()
        self._files: dict[str, TensorFile] = {}

    def note_start(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._samples = _samples_of(tensors)

    def inherit(self, folder: Path, manifest: Manifest, others: Sequence[Path]) -> None:
        """Take over the files of the checkpoint that a trial resumes. `others` may hold their second copies."""
        files = {n: TensorFile(entry, {}, {}) for n, entry in manifest.files.items() if n.startswith(self._prefix)}
        chunks = list(chunks_of(manifest.tensors))
        if files:
            chunks += own_chunks(manifest, read_index(folder, manifest, self._rank))
        for dtype, chunk in chunks:
            if chunk.file in files:
                files[chunk.file].chunks[chunk.key], files[chunk.file].dtypes[chunk.key] = chunk, dtype
        self._folder, self._earlier, self._files = folder, others, files

    def note_saved(self, folder: Path, files: Mapping[str, TensorFile]) -> None:
        self._folder, self._earlier = folder, [self._folder] if self._folder else []
        self._files = {name: each for name, each in files.items() if name.startswith(self._prefix)}

    def lacks_a_second_copy(self, name: str, file: TensorFile) -> bool:
        return name.startswith(self._prefix) and self._files.get(name) != file

    def link(self, tensors: Mapping[str, torch.Tensor], folder: Path) -> dict[str, TensorFile]:
        """Link into `folder` those of the last save's files that hold just what `tensors` do, and return them."""
        linked = {}
        for name, file in self._files.items():
            changed = {key for key in file.chunks if key not in tensors or not file.holds(key, tensors[key])}
            self._volatile |= changed & tensors.keys()
            copies = self._independent_copies(name)
            if not changed and any(_is_intact(old, file) and link(old, folder / name) for old in copies):
                linked[name] = file
        return linked

    def _independent_copies(self, name: str) -> Iterator[Path]:
        """Yield the copies of a file that the last checkpoint does not rest on."""
        assert self._folder is not None
        for path in (self._folder / f"{name}{SPARE}", *(folder / name for folder in self._earlier)):
            with contextlib.suppress(OSError):
                if not path.samefile(self._folder / name):
                    yield path

    def set_apart(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, list[str]]:
        """Group the tensors that seem not to change into new files. Return the tensors' names by file."""
        earlier, self._samples = self._samples, self._samples | _samples_of(tensors)
        unchanged = {
            name: tensor.nbytes
            for name, tensor in tensors.items()
            if name in earlier and earlier[name] == self._samples[name] and name not in self._volatile
        }
        size = sum(unchanged.values())
        if size < max(_SMALLEST_FILE, _LEAST_SHARE * sum(tensor.nbytes for tensor in tensors.values())):
            return {}
        groups = _in_groups(unchanged, max(size / self._most_files, _SMALLEST_FILE))
        return {f"{self._prefix}{xxhash.xxh3_64_hexdigest(repr(each).encode())}.safetensors": each for each in groups}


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
        total += size
        if total >= least:
            yield group
            group, total = [], 0
    if group:
        yield group


def _is_intact(path: Path, file: TensorFile) -> bool:
    """Verify a file before linking it, since its damage would pass into every later checkpoint."""
    try:
        return fault_in_file(path, file.entry, file.chunks.values()) is None
    except OSError:
        return False
