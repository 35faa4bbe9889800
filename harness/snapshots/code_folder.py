"""A code folder as it is submitted: what its snapshot copies, what it links, and what it leaves out."""

import os
from collections import Counter, deque
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from harness.errors import InputError, cause_of
from harness.system.disks import MARKER
from harness.text import one_line

if TYPE_CHECKING:
    import pathspec

MOST_BYTES = 256 << 20
MOST_ENTRIES = 50_000

_SOURCE_SUFFIXES = {".py", ".pyx", ".pxd", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp"}
_LEFT_OUT = {".git", ".hg", ".svn", "__pycache__", ".ipynb_checkpoints", ".mypy_cache", ".pytest_cache", ".ruff_cache"}
_VENV_FOLDERS = {"bin", "etc", "include", "lib", "lib64", "man", "share"}
_PATHS_NAMED = 5


def is_source(name: str) -> bool:
    path = PurePosixPath(name)
    return path.suffix in _SOURCE_SUFFIXES and not path.name.startswith(".")  # editors leave hidden copies


class OverBudget(InputError):
    """The folder is too large to be copied for each trial."""


class CodeFolder:
    """The entries of a code folder, by their paths relative to its root. Making one may raise OverBudget."""

    def __init__(
        self, root: Path, excluded: Collection[Path], includes: Sequence[Path] = (), linked: Sequence[str] = ()
    ) -> None:
        self.root = root
        self.folders: list[str] = []
        self.files: dict[str, int] = {}  # with their sizes
        self.links: dict[str, Path] = {}  # with their targets
        self._excluded = excluded
        self._ignored = read_patterns(root / ".detignore")
        self._included = _by_name(includes, root)
        self._linked = linked
        self._walk()
        self._check_budget()
        for name in linked:
            if not any(PurePosixPath(name).is_relative_to(link) for link in self.links):
                fault = "is left out of the code" if self.original(name).exists() else "does not exist"
                raise InputError(f"runtime.linked_paths names {one_line(name)}, and {self.original(name)} {fault}.")

    def original(self, name: str | Path) -> Path:
        first, *rest = Path(name).parts or [""]
        return self._included.get(first, self.root / first).joinpath(*rest)

    def _walk(self) -> None:
        """Visit the real folders, and then those that links lead to.

        A folder that has links to folders in it is copied only once, and stays a link under its other names.
        Otherwise links that lead to each other would have it copied for every path through them.
        """
        real, through_links = deque([Path()]), deque[Path]()
        first_names: dict[Path, Path] = {}
        with_links: set[Path] = set()
        while (real or through_links) and len(self.files) + len(self.folders) <= MOST_ENTRIES:
            folder = (real or through_links).popleft()
            first = first_names.setdefault(self.original(folder).resolve(), folder)
            if first != folder and first in with_links:
                self.links[str(folder)] = Path(os.path.relpath(first, folder.parent))
                continue
            if folder.parts:
                self.folders.append(str(folder))
            for inner in self._visit(folder):
                if self.original(inner).is_symlink():
                    with_links.update(inner.parents)
                    through_links.append(inner)
                else:
                    real.append(inner)

    def _visit(self, folder: Path) -> list[Path]:
        """Classify one folder's entries, and return the folders to look into."""
        inner = []
        for name in self._names_in(folder):
            path = self.original(name)
            is_folder = os.path.isdir(path)  # noqa: PTH112 (Path's raises where permission is lacking)
            if not (is_folder or os.path.isfile(path)):  # noqa: PTH113
                continue
            if name in self._linked:
                self.links[name] = path
            elif self._is_left_out(name, is_folder):
                continue
            elif not os.access(path, os.R_OK | (os.X_OK if is_folder else 0)):
                self.links[name] = path  # a trial that needs it then gets the real reason
            elif not is_folder:
                self.files[name] = path.stat().st_size
            elif folder.parts and _is_installed(path):
                self.links[name] = path
            else:
                inner.append(Path(name))
        return inner

    def _names_in(self, folder: Path) -> list[str]:
        try:
            names = sorted(str(folder / entry.name) for entry in self.original(folder).iterdir())
        except OSError as error:
            raise InputError(f"Cannot read the code folder {self.original(folder)}: {cause_of(error)}.") from None
        return names if folder.parts else [*names, *self._included]

    def _is_left_out(self, name: str, is_folder: bool) -> bool:
        path = self.original(name)
        if name not in self._included and self._ignored.match_file(f"{name}/" if is_folder else name):
            return True
        if is_folder:
            return path.name in _LEFT_OUT or path.resolve() in self._excluded or os.path.lexists(path / MARKER)
        return path.name in _LEFT_OUT or path in self._excluded

    def _check_budget(self) -> None:
        size, entries = sum(self.files.values()), len(self.files) + len(self.folders)
        if entries > MOST_ENTRIES:
            excess = f"more than {MOST_ENTRIES:,} files and folders, which is the most"
            largest = self._largest(dict.fromkeys((*self.files, *self.folders), 1))
            shares = [f"{one_line(name)} ({count:,} or more)" for name, count in largest]
        elif size > MOST_BYTES:
            excess = f"{size / 2**20:,.0f} MiB, and {MOST_BYTES >> 20} MiB is the most"
            largest = self._largest(self.files)
            shares = [f"{one_line(name)} ({count / 2**20:,.0f} MiB)" for name, count in largest]
        else:
            return
        names = ", ".join(f'"{one_line(name)}"' for name in (*self._linked, *(name for name, _ in largest)))
        raise OverBudget(
            f"{self.root} holds {excess} that a trial gets a copy of. The largest: {', '.join(shares)}.\n"
            f"To have trials use the originals in place, add to the config: runtime: {{linked_paths: [{names}]}}\n"
            "List what they do not need in a .detignore file, or give the folder of the code alone after the config."
        )

    def _largest(self, weights: dict[str, int]) -> list[tuple[str, int]]:
        """Return the heaviest paths that could be linked whole, which are those without source code in them."""
        with_code = {parent for name in self.files if is_source(name) for parent in PurePosixPath(name).parents}
        totals: Counter[str] = Counter()
        for name, weight in weights.items():
            path = PurePosixPath(name)
            outermost = next((each for each in reversed(path.parents[:-1]) if each not in with_code), path)
            totals[path.parts[0] if is_source(name) else str(outermost)] += weight
        largest = totals.most_common(_PATHS_NAMED)
        return [(name, total) for name, total in largest if total >= largest[0][1] / 20]


def _is_installed(folder: Path) -> bool:
    """Return whether the folder is part of a Python environment, which runs only from where it was installed.

    A virtual environment may have been made in a folder that holds the user's files too. Conda's folder is its own.
    """
    if os.path.lexists(folder.parent / "conda-meta"):
        return True
    return folder.name in _VENV_FOLDERS and os.path.lexists(folder.parent / "pyvenv.cfg")


def read_patterns(file: Path) -> "pathspec.GitIgnoreSpec":
    import pathspec  # A late import keeps the commands that take no snapshot quick.

    try:
        lines = file.read_text("utf-8-sig", "surrogateescape").splitlines() if file.is_file() else []
        return pathspec.GitIgnoreSpec.from_lines(lines)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {file}: {error}. Its lines are those of a .gitignore.") from None


def _by_name(includes: Iterable[Path], root: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in (Path(os.path.abspath(each.expanduser())) for each in includes):  # noqa: PTH100 (a link keeps its name)
        if not path.exists():
            raise InputError(f"Cannot include {path}, which does not exist.")
        if path.parent == root:
            continue
        if path.name in found or os.path.lexists(root / path.name):
            raise InputError(f"Cannot include {path}, since the code already has a {path.name}. Rename one.")
        found[path.name] = path
    return found
