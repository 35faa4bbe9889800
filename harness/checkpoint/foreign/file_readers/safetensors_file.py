"""A safetensors file, or the several files that an index names."""

import functools
import json
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors

from harness.checkpoint.errors import CheckpointError, DamagedCheckpoint
from harness.checkpoint.foreign.file_readers.safe_pickle import parsing
from harness.checkpoint.format.encoding import dtype_named
from harness.checkpoint.format.lazy_tensor import Piece, StoredTensor
from harness.checkpoint.format.tensor_file import SAFETENSORS_DTYPES
from harness.checkpoint.stores.file_access import DIRECT

_DTYPE_NAMES = {code: name for name, code in SAFETENSORS_DTYPES.items()} | {"C64": "complex64"}


def looks_like_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def read_safetensors(path: Path) -> dict[str, StoredTensor]:
    with parsing(path, "a safetensors file"), path.open("rb") as file:
        # The library checks the header against the file. Its own tensors would keep the whole file mapped.
        with safetensors.safe_open(path, "pt"):
            (size,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(size))
        header.pop("__metadata__", None)
        tensors = {}
        for name, entry in header.items():
            if entry["dtype"] not in _DTYPE_NAMES:
                raise CheckpointError(f"{path} holds {name} as {entry['dtype']}, which cannot be trained. Convert it.")
            dtype, shape = dtype_named(_DTYPE_NAMES[entry["dtype"]]), tuple(entry["shape"])
            read = functools.partial(DIRECT.read_elements, path, 8 + size + entry["data_offsets"][0], dtype, shape)
            tensors[name] = StoredTensor(dtype, shape, [Piece([0] * len(shape), shape, read, read)])
        return tensors


def read_indexed(index: Path, read_shard: Callable[[Path], Any]) -> dict[str, Any]:
    with parsing(index, "an index of weights"):
        files_by_name = dict(json.loads(index.read_bytes())["weight_map"])
        if outside := [file for file in files_by_name.values() if Path(file).name != file]:
            raise ValueError(f"it points outside its folder, to {outside[0]}")
        shards = {file: read_shard(index.with_name(file)) for file in dict.fromkeys(files_by_name.values())}
        for name, file in files_by_name.items():
            if name not in shards[file]:
                raise DamagedCheckpoint(index.with_name(file), f"lacks {name}, which {index.name} says it holds")
        return {name: shards[file][name] for name, file in files_by_name.items()}
