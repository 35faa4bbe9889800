"""Keeps Python's garbage collector from walking through imported modules, which takes a third of a short process."""

import atexit
import contextlib
import gc
import itertools
import sys
import weakref
from collections.abc import Iterator

_OBJECTS_BETWEEN_COLLECTIONS = 50_000
_last_frozen_module = ""


def collect_rarely() -> None:
    """Collect seldom, and not at exit. Only a process that runs none of the user's code may call this."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # handlers run in reverse order, so this is the last


@contextlib.contextmanager
def importing_for_good() -> Iterator[None]:
    """Hide what the block imports from every later collection, which in a fork would also copy each of its pages."""
    global _last_frozen_module
    gc.disable()
    try:
        yield
    finally:
        _last_frozen_module = next(reversed(sys.modules))
        gc.freeze()
        gc.enable()


def skip_finalizers_at_exit() -> None:
    """Keep the `weakref.finalize` callbacks that exist by now from running when this process or a fork of it exits."""
    for thing in gc.get_objects():
        if type(thing) is weakref.finalize:
            thing.atexit = False


def unfrozen_modules() -> list[str]:
    """Return the modules imported since `importing_for_good`, without touching the pages of the thousands before."""
    return list(itertools.takewhile(lambda name: name != _last_frozen_module, reversed(sys.modules)))
