"""Unpickles without importing or calling anything that the file names.

Each allowed name stands for a function of ours that builds plain data from arguments that it checks.
"""

import collections
import contextlib
import errno
import io
import pickle
import pickletools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch

from harness.checkpoint.errors import DamagedCheckpoint, StorageError, UntrustedPickle
from harness.checkpoint.format.lazy_tensor import map_leaves
from harness.errors import HarnessError, cause_of

_LEAVES_PER_BYTE = 20  # shared references let a small pickle describe a huge tree
_MARK_OPCODES = {"PUT", "BINPUT", "LONG_BINPUT"}
_EXTENSION_OPCODES = {"EXT1", "EXT2", "EXT4"}  # they reach a global without naming it


@contextlib.contextmanager
def parsing(path: Path, what: str) -> Iterator[None]:
    """Report any failure of the block as damage to `path`. A parser given arbitrary bytes fails in arbitrary ways."""
    try:
        yield
    except HarnessError:
        raise
    except FileNotFoundError as error:
        raise DamagedCheckpoint(Path(error.filename or path), "is missing") from None
    except Exception as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL, errno.EISDIR, errno.ENOTDIR):
            # Not damage: falling back to an older checkpoint would give up a good one.
            raise StorageError(f"Cannot read {error.filename or path}: {cause_of(error)}.") from None
        detail = " ".join(str(error).split())[:200] or type(error).__name__
        raise DamagedCheckpoint(path, f"is cut short, or is not {what} ({detail})") from None


class Function:
    """A pickle gets this for an allowed name. It can be called, and not altered."""

    __slots__ = ("_call",)

    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __call__(self, *args: Any) -> Any:
        return self._call(*args)

    def __setstate__(self, state: Any) -> None:
        raise ValueError("it tries to alter a function")


class StandIn:
    """A pickle gets this in place of a class that only holds data."""

    def __new__(cls, *args: Any) -> "StandIn":
        stand_in = super().__new__(cls)
        stand_in.state = args
        return stand_in

    def __setstate__(self, state: Any) -> None:
        self.state: Any = state


class _Dtype:
    def __init__(self, code: str, *_: Any) -> None:
        self.dtype = np.dtype(str(code))
        if self.dtype.kind not in "biufcUS":
            raise UntrustedPickle("The checkpoint", f"NumPy array of {self.dtype}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    def __init__(self, *_: Any) -> None:
        self.array: Any = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, is_fortran, raw = state[-4:]
        self.array = _array(raw, dtype, shape, "F" if is_fortran else "C")


def _array(raw: bytes, dtype: _Dtype, shape: Any, order: Any) -> Any:
    return np.frombuffer(raw, dtype.dtype).reshape(shape, order=order).copy()


_FACTORIES = {name: Function(kind) for name, kind in {"dict": dict, "list": list, "int": int, "float": float}.items()}
_NUMPY: dict[str, Callable[..., Any]] = {
    "multiarray._reconstruct": _Array,
    "multiarray.scalar": lambda dtype, raw: _array(raw, dtype, (), "C")[()],
    "numeric._frombuffer": _array,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "builtins.complex": complex,
    "builtins.bytes": lambda: b"",
    "builtins.bytearray": lambda raw=b"", *_: raw.encode("latin-1") if isinstance(raw, str) else bytes(memoryview(raw)),
    "_codecs.encode": lambda text, _: text.encode("latin-1"),
    "collections.OrderedDict": collections.OrderedDict,
    "collections.Counter": collections.Counter,
    "collections.deque": collections.deque,
    "collections.defaultdict": lambda factory=None: collections.defaultdict(factory and factory._call),
    "pathlib.PosixPath": PurePosixPath,
    "pathlib._local.PosixPath": PurePosixPath,
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    **{f"numpy.{core}.{name}": build for core in ("core", "_core") for name, build in _NUMPY.items()},
    "torch.Size": torch.Size,
    "torch.device": torch.device,
}
_ALLOWED: dict[str, Any] = {
    **{name: Function(build) for name, build in _FUNCTIONS.items()},
    **{f"builtins.{name}": function for name, function in _FACTORIES.items()},
    **{f"torch.{name}": value for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
}
# Settings that often lie beside the state. They come back as dicts.
_NAMESPACES = ("argparse.Namespace", "types.SimpleNamespace")
_DICTS = ("AttributeDict",)
_SINCE_PYTHON_3 = {"long": "int", "xrange": "range"}


class _Unpickler(pickle.Unpickler):
    def __init__(self, raw: bytes, path: Path, find_more: Callable[[str], Any]) -> None:
        super().__init__(io.BytesIO(raw), encoding="latin-1")
        self._path = path
        self._find_more = find_more

    def find_class(self, module: str, name: str) -> Any:
        full = f"{'builtins' if module == '__builtin__' else module}.{_SINCE_PYTHON_3.get(name, name)}"
        if full in _ALLOWED:
            return _ALLOWED[full]
        if full == "torch.torch_version.TorchVersion":
            return str
        if name in _DICTS and "lightning" in module:
            return collections.OrderedDict
        found = StandIn if full in _NAMESPACES else self._find_more(full)
        if found is None:
            raise UntrustedPickle(str(self._path), full)
        # A class of its own for each use, since a pickle can set attributes on whatever it is given.
        return type(name, (StandIn,), {}) if found is StandIn else found


def end_of_pickle(stream: Any) -> int:
    """Check the sizes that the next pickle claims, without building anything, and return where it ends."""
    start = stream.tell()
    for opcode, argument, position in pickletools.genops(stream):
        if opcode.name in _MARK_OPCODES and int(argument or 0) > int(position or 0) - start + 1:
            raise ValueError(f"it claims {argument} objects")
        if opcode.name in _EXTENSION_OPCODES:
            raise ValueError("it uses the extension registry")
    return int(stream.tell())


def unpickle(
    raw: bytes,
    path: Path,
    find_more: Callable[[str], Any] = lambda _: None,
    persistent_load: Callable[[Any], Any] | None = None,
    keep_stand_ins: bool = False,
) -> Any:
    """Return the pickle's plain data. `find_more` resolves further allowed names. Call this inside `parsing`."""
    end_of_pickle(io.BytesIO(raw))
    unpickler = _Unpickler(raw, path, find_more)
    if persistent_load is not None:
        unpickler.persistent_load = persistent_load  # type: ignore[method-assign]
    value = unpickler.load()
    _check_size(value, limit=_LEAVES_PER_BYTE * len(raw))
    return value if keep_stand_ins else map_leaves(value, _plain)


def _check_size(value: Any, limit: int) -> None:
    pending, count = [value], 0
    while pending:
        item = pending.pop()
        if isinstance(item, StandIn):
            children = [item.state]
        elif isinstance(item, dict):
            if getattr(item, "__dict__", {}).keys() - {"_metadata"}:
                raise ValueError("it gives a mapping methods of its own")
            children = [*item.keys(), *item.values(), *getattr(item, "__dict__", {}).values()]
        else:
            children = list(item) if isinstance(item, list | tuple | set | frozenset | collections.deque) else []
        count += len(children)
        if count > limit:
            raise ValueError("it contains itself, or repeats itself without bound")
        pending += children


def _plain(leaf: Any) -> Any:
    if isinstance(leaf, _Array):
        return leaf.array
    if isinstance(leaf, _Dtype):
        return leaf.dtype
    if isinstance(leaf, StandIn):
        return map_leaves(leaf.state if isinstance(leaf.state, Mapping) else {}, _plain)
    return None if isinstance(leaf, Function | type) else leaf


def read_pickle(path: Path, trust_pickle: bool) -> Any:
    with parsing(path, "a pickle"):
        try:
            return unpickle(path.read_bytes(), path)
        except UntrustedPickle:
            if not trust_pickle:
                raise
            return pickle.loads(path.read_bytes())
