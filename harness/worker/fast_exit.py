"""Ends a worker without unloading torch, for which the next trial would wait a second."""

import atexit
import contextlib
import ctypes
import gc
import io
import os
import sys
import threading
from types import ModuleType
from typing import NoReturn

from harness.system.garbage import unfrozen_modules

_LEFT_LOADED = {*sys.stdlib_module_names, "__main__", "harness", "trial_api", "torch"}


def fast_exit(code: int) -> NoReturn:
    """Exit after joining threads, running exit handlers and finalising the user's modules, as any exit would."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    # This comes before the collection, which would close a file and the layers on it in any order.
    _finish_writing([thing for thing in gc.get_objects() if issubclass(type(thing), io.IOBase)])
    for name in reversed(unfrozen_modules()):
        if _is_the_users(name, sys.modules.get(name)):
            del sys.modules[name]
    gc.collect()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    ctypes.CDLL(None).fflush(None)
    os._exit(code)


def _is_the_users(name: str, module: object) -> bool:
    """Return whether a module is in the snapshot, on PYTHONPATH, or installed as editable."""
    file = vars(module).get("__file__") if type(module) is ModuleType else None
    return isinstance(file, str) and "-packages/" not in file and name.partition(".")[0] not in _LEFT_LOADED


def _finish_writing(files: list[io.IOBase]) -> None:
    """Flush the files that are being written. One that is being read is left alone, since a thread may wait in it."""
    # A compressor's output is whole only once it is closed, and there may be buffers above and below it.
    plain = io.TextIOBase, io.BufferedWriter, io.BufferedRandom, io.BufferedRWPair, io.RawIOBase
    for closes in (False, True, False):
        for file in files:
            with contextlib.suppress(Exception):
                if file.writable():
                    (file.close if closes and not isinstance(file, plain) else file.flush)()
