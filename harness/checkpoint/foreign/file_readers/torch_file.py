"""What `torch.save` wrote, as a zip or in the container from before torch 1.6.

`torch.load` either runs the file's code or refuses older pickles, and allocates whatever size a file claims.
"""

import functools
import io
import math
import mmap
import struct
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from harness.checkpoint.errors import CheckpointError, DamagedCheckpoint, UntrustedPickle
from harness.checkpoint.foreign.file_readers.safe_pickle import Function, StandIn, end_of_pickle, parsing, unpickle
from harness.checkpoint.format.lazy_tensor import Piece, StoredTensor
from harness.checkpoint.stores.file_access import DIRECT

_WHAT = "a file from torch.save"
_ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_BLOCK_BYTES = 1 << 20
_BEST_DEFLATE_RATIO = 1032
_MOST_ELEMENTS_REPEATED = 1 << 24  # in an expanded tensor, whose size its storage does not vouch for
_STORAGE_DTYPES = {
    "Float": torch.float32,
    "Double": torch.float64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Untyped": torch.uint8,
    "Bool": torch.bool,
    "ComplexFloat": torch.complex64,
    "ComplexDouble": torch.complex128,
}


def looks_like_torch_file(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(32)
    return head.startswith(_ZIP_MAGIC) or _LEGACY_MAGIC.to_bytes(10, "little") in head


def read_torch_file(path: Path, trust_pickle: bool, start: int = 0, length: int | None = None) -> Any:
    """Return the saved object, with its tensors left on disk. `start` and `length` pick out a part of the file."""
    with parsing(path, _WHAT), path.open("rb") as file:
        stream = file if length is None else io.BufferedReader(_Slice(file, start, length))
        try:
            return _Contents(path, start).read(stream)
        except UntrustedPickle:
            if not trust_pickle:
                raise
        stream.seek(0)
        try:
            return torch.load(stream, map_location="cpu", weights_only=False)
        except (ImportError, AttributeError) as error:
            raise CheckpointError(f"{path} needs a class that cannot be imported here: {error}.") from None


class _Slice(io.RawIOBase):
    def __init__(self, file: io.BufferedReader, start: int, length: int) -> None:
        self._file, self._start, self._length, self._at = file, start, length, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(offset + (0, self._at, self._length)[whence], 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._at)
        count = self._file.readinto(memoryview(buffer)[: max(self._length - self._at, 0)])
        self._at += count
        return count


@dataclass(eq=False)
class _Storage:
    path: Path
    dtype: torch.dtype
    size: int  # in bytes
    was_on_cpu: bool
    start: int = -1  # in the file
    crc: int = 0  # 0 if there is none, or it has been checked
    inflate: Callable[[], bytes] | None = None

    def read(self, dtype: torch.dtype, offset: int, count: int) -> torch.Tensor:
        with parsing(self.path, _WHAT):
            if self.inflate is not None:
                raw = bytearray(self.inflate()[offset * dtype.itemsize :][: count * dtype.itemsize])
                return torch.frombuffer(raw, dtype=dtype, count=count).clone()
            if self.crc and self._crc_on_disk() != self.crc:
                raise DamagedCheckpoint(self.path, "holds a tensor that does not match its checksum")
            self.crc = 0
            return DIRECT.read_elements(self.path, self.start + offset * dtype.itemsize, dtype, [count])

    def _crc_on_disk(self) -> int:
        crc = 0
        with self.path.open("rb") as file:
            file.seek(self.start)
            for done in range(0, self.size, _BLOCK_BYTES):
                crc = zlib.crc32(file.read(min(_BLOCK_BYTES, self.size - done)), crc)
        return crc

    def __setstate__(self, state: Any) -> None:
        raise ValueError("it tries to alter a storage")


class _Contents:
    def __init__(self, path: Path, start: int) -> None:
        self._path = path
        self._start = start
        self._storages: dict[str, _Storage] = {}
        self._tensors: dict[tuple[Any, ...], StoredTensor] = {}
        self._functions: dict[str, Callable[..., Any]] = {
            "torch._utils._rebuild_tensor": lambda *args: self._tensor(args, None, ()),
            "torch._utils._rebuild_tensor_v2": lambda *args: self._tensor(args[:4], None, args[6:]),
            "torch._utils._rebuild_tensor_v3": lambda *args: self._tensor(args[:4], args[6], args[7:]),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
            "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda tensor, *_: tensor,
            "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, args, state: rebuild(*args),
            "torch.Tensor": lambda: None,
            "builtins.getattr": _name_of_a_member,
        }

    def read(self, stream: Any) -> Any:
        is_zip = stream.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
        size = stream.seek(0, io.SEEK_END)
        if is_zip:
            return self._read_zip(stream, size)
        if isinstance(stream.raw, _Slice):
            stream.seek(0)
            return self._read_legacy(io.BytesIO(stream.read()), size)
        with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as mapped:  # reads no more than is there
            return self._read_legacy(mapped, size)

    def _read_zip(self, stream: Any, size: int) -> Any:
        archive = zipfile.ZipFile(stream)
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if "constants.pkl" in entries:
            raise CheckpointError(f"{self._path} is a TorchScript program. Save its state_dict() instead.")
        if "data.pkl" not in entries and not any(name.startswith("data/") for name in entries):
            raise CheckpointError(f"{self._path} is a zip of other files. If it holds a checkpoint, unpack it first.")
        if any(entry.compress_size > size for entry in entries.values()):
            raise ValueError("an entry is larger than the file")
        if "byteorder" in entries and _bytes_of(archive, entries["byteorder"]) != b"little":
            raise CheckpointError(f"{self._path} is big-endian. Save it again on a little-endian machine.")
        value = self._unpickle(_bytes_of(archive, entries["data.pkl"]))
        for key, storage in self._storages.items():
            entry = entries[f"data/{key}"]
            stream.seek(entry.header_offset)
            magic, name_size, extra_size = struct.unpack("<4s22xHH", stream.read(30))
            start = entry.header_offset + 30 + name_size + extra_size
            is_stored = entry.compress_type == zipfile.ZIP_STORED
            available = size - start if is_stored else _BEST_DEFLATE_RATIO * entry.compress_size
            if magic != _ZIP_MAGIC or entry.file_size != storage.size or storage.size > available:
                raise ValueError(f"storage {key} claims {storage.size:,} bytes that are not there")
            storage.start, storage.crc = self._start + start, entry.CRC
            if not is_stored:  # someone has unpacked it and zipped it again
                storage.inflate = functools.partial(_inflate, self._path, entry.filename)
        return value

    def _read_legacy(self, stream: Any, size: int) -> Any:
        def next_pickle() -> bytes:
            start = stream.tell()
            end = end_of_pickle(stream)
            stream.seek(start)
            return bytes(stream.read(end - start))

        first = self._unpickle(next_pickle())
        if not (isinstance(first, int) and first == _LEGACY_MAGIC):
            raise ValueError("it does not start as one")
        next_pickle(), next_pickle()  # the protocol and the machine
        value = self._unpickle(next_pickle())
        keys = self._unpickle(next_pickle())
        for key in keys:
            storage = self._storages[key]
            (count,) = struct.unpack("<q", stream.read(8))
            if count * storage.dtype.itemsize != storage.size or stream.tell() + storage.size > size:
                raise ValueError(f"storage {key} claims {storage.size:,} bytes that are not there")
            storage.start = self._start + stream.tell()
            stream.seek(storage.size, io.SEEK_CUR)
        if self._storages.keys() - set(keys):
            raise ValueError("a tensor has no storage")
        return value

    def _unpickle(self, raw: bytes) -> Any:
        return unpickle(raw, self._path, self._find, self._storage)

    def _find(self, name: str) -> Any:
        if name in self._functions:
            return Function(self._functions[name])
        if name.startswith("deepspeed."):  # Its loss scaler, its stage and its map of fragments only hold data.
            return StandIn
        module, _, kind = name.rpartition(".")
        if module in ("torch", "torch.storage", "torch.cuda") and kind.endswith("Storage"):
            return _STORAGE_DTYPES.get(kind.removesuffix("Storage"))
        return None

    def _storage(self, identity: tuple[Any, ...]) -> _Storage:
        kind, dtype, key, location, count, *view = identity
        if kind != "storage" or any(view) or type(count) is not int or count < 0:
            raise ValueError("a storage is described in an unknown way")
        return self._storages.setdefault(key, _Storage(self._path, dtype, count * dtype.itemsize, location == "cpu"))

    def _tensor(self, view: tuple[Any, ...], dtype: Any, flags: tuple[Any, ...]) -> StoredTensor:
        storage, offset, shape, strides = view
        dtype, shape, strides = dtype or storage.dtype, tuple(shape), tuple(strides)
        if any(flags) or not all(type(n) is int and 0 <= n < 2**62 for n in (offset, *shape, *strides)):
            raise ValueError("a tensor is described in an unknown way")
        span = _span(shape, strides)
        fits = span == 0 or (offset + span) * dtype.itemsize <= storage.size
        if not fits or math.prod(shape) > max(span, _MOST_ELEMENTS_REPEATED):
            raise ValueError(f"a tensor of shape {list(shape)} claims more than its storage holds")
        torch.empty(shape, dtype=dtype, device="meta")  # torch has limits of its own on a shape

        def read(rows: range | None = None) -> torch.Tensor:
            first = offset if rows is None else offset + rows.start * strides[0]
            sizes = shape if rows is None else (len(rows), *shape[1:])
            if not (count := _span(sizes, strides)):
                return torch.empty(sizes, dtype=dtype, device="cpu")
            values: torch.Tensor = storage.read(dtype, first, count).as_strided(sizes, strides)
            return values if count == values.numel() else values.contiguous()

        tensor = StoredTensor(dtype, shape, [Piece([0] * len(shape), shape, read, read)], storage.was_on_cpu)
        return self._tensors.setdefault((storage, dtype, offset, shape, strides), tensor)


def _name_of_a_member(kind: Any, name: str) -> str:
    """Stand in for `getattr`, through which early releases of Python 3.11 pickle the member of an enum."""
    if not (isinstance(kind, type) and issubclass(kind, StandIn)):
        raise UntrustedPickle("The checkpoint", "builtins.getattr")
    return name


def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """Count the elements of a storage from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _bytes_of(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    with archive.open(entry) as file:
        if not entry.CRC:  # torch can be told to write no checksums
            file._expected_crc = None  # type: ignore[attr-defined]
        return file.read()


def _inflate(path: Path, name: str) -> bytes:
    with zipfile.ZipFile(path) as archive:
        return archive.read(name)
