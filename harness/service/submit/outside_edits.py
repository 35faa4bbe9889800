"""Edits to what a trial uses from outside its code folder. No snapshot holds those files, so their times must tell."""

import contextlib
import importlib.util
import itertools
import os
import re
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePosixPath

from harness.snapshots.mentions import imports_in, text_of

_MOST_FILES = 200_000  # At most this many files are looked at under one path.
_OURS = ("harness", "trial_api", "determined", "__main__")
_A_LOG = re.compile(r"(?i)(^|[/._-])(logs?|tfevents)([/._-]|$)|\.(out|err)$")


def looks_like_a_log(name: str) -> bool:
    return _A_LOG.search(name) is not None


def changed_files(paths: Iterable[str], since: float, ignored: Collection[Path]) -> Iterator[str]:
    """Yield each named file that has changed, and the first changed file under each named folder.

    A folder that holds one of the `ignored`, or lies at the root as /tmp does, is no one trial's data.
    """
    for path in (Path(os.path.expanduser(re.sub(r"^\$\{?HOME\}?", "~", each))) for each in paths):  # noqa: PTH111
        if not os.path.isdir(path):  # noqa: PTH112 (Path's raises where permission is lacking)
            files: Iterable[Path] = [path]
        elif len(path.parts) > 2 and not any(
            each.is_relative_to(path) or path.is_relative_to(each) for each in ignored
        ):
            files = itertools.islice(_files_under(path), _MOST_FILES)
        else:
            continue
        data = (file for file in files if not looks_like_a_log(str(file.relative_to(path.parent))))
        yield from itertools.islice((str(file) for file in data if _has_changed(file, since)), 1)


def changed_modules(imports: Iterable[str], since: float, code_folder: Path) -> Iterator[str]:
    """Yield the changed sources of the user's own packages, which PYTHONPATH or an editable install brings in."""
    installed = [
        sysconfig.get_path("stdlib"),
        str(code_folder),
        *(each for each in sys.path if each.endswith("-packages")),
    ]
    pending, seen = set(imports), set(_OURS)
    while pending := pending - seen:
        seen.add(name := pending.pop())
        for place in _places_of(name):
            if not any(PurePosixPath(place).is_relative_to(each) for each in installed):
                for file in (each for each in (place, *_files_under(place)) if each.suffix == ".py"):
                    with contextlib.suppress(OSError):
                        pending |= imports_in(text_of(file))
                    if _has_changed(file, since):
                        yield str(file)


def _places_of(module: str) -> list[Path]:
    """Return a top-level module's file or folders. Finding them runs none of its code."""
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return []
    if spec is None:
        return []
    places = spec.submodule_search_locations or ([spec.origin] if spec.origin and spec.has_location else [])
    return list(map(Path, places))


def _files_under(folder: Path) -> Iterator[Path]:
    for parent, inner, names in os.walk(folder):
        inner[:] = [name for name in inner if not name.startswith((".", "__pycache__"))]
        yield from (Path(parent, name) for name in names if not name.startswith("."))


def _has_changed(file: Path, since: float) -> bool:
    try:
        return file.is_file() and file.stat().st_ctime > since
    except OSError:
        return False
