"""Writes tensors as a safetensors file.

The library's writer cannot stream, hash or fsync, so the few lines of the format are written here.
"""

import json
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import torch
import xxhash

from harness.checkpoint.format.encoding import dtype_name
from harness.checkpoint.format.lazy_tensor import AnyTensor, loaded
from harness.checkpoint.format.manifest import Chunk, FileEntry
from harness.system.files import write_durably

SAFETENSORS_DTYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_ALIGNMENT = 64
_SAMPLE = 1024
_Tensor = TypeVar("_Tensor", bound=AnyTensor)


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """Return a tensor's elements in row-major order, without a copy where they already lie so."""
    if tensor.numel() == 0:
        return memoryview(b"")
    dense = tensor.resolve_conj().resolve_neg().cpu().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data


def sample_of(shape: tuple[int, ...]) -> tuple[slice, ...]:
    """Return an index that picks about a thousand elements, spread over the whole shape."""
    per_dimension = max(round(_SAMPLE ** (1 / max(len(shape), 1))), 2)
    return tuple(slice(None, None, size // per_dimension + 1) for size in shape)


def spot_digest(tensor: torch.Tensor) -> str:
    """Return a cheap digest of a sample, which tells apart tensors that were drawn or trained apart."""
    sample = raw_bytes(tensor.detach()[sample_of(tensor.shape)])
    return f"{tensor.dtype}{list(tensor.shape)}{xxhash.xxh3_64_hexdigest(sample)}"


def in_file_order(tensors: Mapping[str, _Tensor]) -> list[tuple[str, _Tensor]]:
    """Sort by element size, widest first, which aligns every tensor in a format that allows no gaps."""
    return sorted(tensors.items(), key=lambda item: -item[1].element_size())


def write_tensor_file(
    path: Path,
    tensors: Mapping[str, AnyTensor],
    metadata: dict[str, str] | None = None,
    write: Callable[[Path, Iterable[bytes | memoryview]], None] = write_durably,
) -> tuple[FileEntry, dict[str, Chunk]]:
    """Write the file. A tensor that is on disk or on a device is in memory only while it is being written."""
    ordered = in_file_order(tensors)
    head = _head(ordered, metadata)
    chunks: dict[str, Chunk] = {}

    def pieces() -> Iterator[bytes | memoryview]:
        yield head
        start = len(head)
        for name, tensor in ordered:
            raw = raw_bytes(loaded(tensor))
            chunks[name] = Chunk(
                file=path.name,
                key=name,
                start=start,
                size=len(raw),
                offsets=[0] * tensor.ndim,
                shape=list(tensor.shape),
                xxh3=xxhash.xxh3_64_hexdigest(raw),
            )
            start += len(raw)
            yield raw
            del raw

    write(path, pieces())
    size = len(head) + sum(chunk.size for chunk in chunks.values())
    return FileEntry(size=size, head_size=len(head), head_xxh3=xxhash.xxh3_64_hexdigest(head)), chunks


def _head(ordered: list[tuple[str, AnyTensor]], metadata: dict[str, str] | None) -> bytes:
    header: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    start = 0
    for name, tensor in ordered:
        dtype = SAFETENSORS_DTYPES.get(dtype_name(tensor.dtype))
        # A type that safetensors lacks goes in as bytes; the manifest has the real one.
        shape = list(tensor.shape) if dtype else [tensor.nbytes]
        header[name] = {"dtype": dtype or "U8", "shape": shape, "data_offsets": [start, start + tensor.nbytes]}
        start += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    return struct.pack("<Q", len(text)) + text
