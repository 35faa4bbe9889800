"""The copy of a code folder that a trial runs from. Small files are copied, and bulk data is linked."""

import json
import os
import shutil
import stat
import zipfile
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pathspec
import xxhash

from harness.checkpoint.storage import MARKER
from harness.errors import InputError, cause_of

_SOURCE_SUFFIXES = {".py", ".pyx", ".pxd", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp"}
_LEFT_OUT = {".git", ".hg", ".svn", "__pycache__", ".ipynb_checkpoints", ".mypy_cache", ".pytest_cache", ".ruff_cache"}
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_LARGEST_COPIED = 1 << 20
_MOST_BYTES_COPIED = 64 << 20
_MOST_FILES_COPIED = 2000
_MOST_SOURCES = 20_000
_BULK_ENTRIES = 1000  # a folder with this many entries and no Python among them is data
_MOST_FOLDERS_SEARCHED = 500
_CODECS = ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
_MOST_BYTES_ARCHIVED = 8 << 20  # the archive goes into every checkpoint


@dataclass(frozen=True)
class SnapshotFolder:
    path: Path

    @property
    def code(self) -> Path:
        return self.path / "code"

    @property
    def archive(self) -> Path:
        return self.path / "code.zip"

    @property
    def index(self) -> Path:
        return self.path / "code.json"

    def digests(self) -> dict[str, str]:
        return dict(json.loads(self.index.read_text()))


def is_source(name: str) -> bool:
    path = Path(name)
    return path.suffix in _SOURCE_SUFFIXES and not path.name.startswith(".")  # editors leave hidden copies


def source_digest(digests: dict[str, str]) -> str:
    return xxhash.xxh3_128_hexdigest(
        json.dumps(sorted(item for item in digests.items() if is_source(item[0]))).encode()
    )


class CodeFolder:
    """A code folder as it is now: what a snapshot would copy, and what it would link."""

    def __init__(self, root: Path, excluded: Collection[Path], includes: Sequence[Path] = ()) -> None:
        self.root = root
        self._excluded = excluded
        self._copied: dict[str, bytes] = {}
        self._linked: list[str] = []
        self._ignored = _read_detignore(root / ".detignore")
        self._included = _by_name(includes, root)
        self._folders: list[str] = []
        self._sources = self._other_files = self._other_bytes = 0
        # Breadth first, so that the budget goes to the files nearest the code.
        folders: deque[tuple[Path, tuple[Path, ...]]] = deque([(Path(), (root,))])
        while folders:
            folder, lineage = folders.popleft()
            folders.extend((inner, (*lineage, self._source(inner).resolve())) for inner in self._visit(folder, lineage))
        self.digests = {name: xxhash.xxh3_64_hexdigest(content) for name, content in self._copied.items()}
        self.digests |= {name: _link_digest(self._source(name)) for name in self._linked}

    def write(self, snapshot: SnapshotFolder, secrets: Collection[str]) -> None:
        for name in ("", *self._folders):
            (snapshot.code / name).mkdir(parents=True)
        for name, content in self._copied.items():
            (snapshot.code / name).write_bytes(content)
            if os.access(self._source(name), os.X_OK):
                shutil.copymode(self._source(name), snapshot.code / name)
        for name in self._linked:
            (snapshot.code / name).symlink_to(self._source(name))
        snapshot.index.write_text(json.dumps(self.digests))
        self._write_archive(snapshot.archive, [secret.encode(codec) for secret in secrets for codec in _CODECS])

    def _write_archive(self, path: Path, secrets: list[bytes]) -> None:
        room = _MOST_BYTES_ARCHIVED
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in sorted(self._copied.items(), key=lambda item: len(item[1])):
                # Checkpoints get passed around, and hidden files such as `.env` hold secrets.
                is_private = Path(name).name.startswith(".") or not name.isprintable()
                is_private = is_private or any(secret in content for secret in secrets)  # as the config itself may
                if is_source(name) or (len(content) <= room and not is_private):
                    archive.writestr(name, content)
                    room -= 0 if is_source(name) else len(content)

    def _source(self, name: str | Path) -> Path:
        first, *rest = Path(name).parts or [""]
        return self._included.get(first, self.root / first).joinpath(*rest)

    def _visit(self, folder: Path, lineage: tuple[Path, ...]) -> list[Path]:
        """Sort one folder's entries, and return the folders to look into."""
        try:
            entries = sorted(entry.name for entry in self._source(folder).iterdir())
        except OSError as error:
            raise InputError(f"Cannot read the code folder {self._source(folder)}: {cause_of(error)}.") from None
        inner = []
        for name in (str(folder / entry) for entry in (*entries, *(() if folder.parts else self._included))):
            path = self._source(name)
            if name not in self._included and self._ignored.match_file(name + "/" * os.path.isdir(path)):  # noqa: PTH112
                continue
            if os.path.isfile(path):  # noqa: PTH113 (Path's raises where permission is lacking)
                self._add_file(path, name)
            elif not os.path.isdir(path) or self._is_left_out(path):  # noqa: PTH112
                continue
            elif path.resolve() in lineage or _is_data(path):
                self._linked.append(name)
            else:
                self._folders.append(name)
                inner.append(Path(name))
        return inner

    def _is_left_out(self, folder: Path) -> bool:
        return folder.name in _LEFT_OUT or folder.resolve() in self._excluded or os.path.lexists(folder / MARKER)

    def _add_file(self, path: Path, name: str) -> None:
        try:
            if is_source(name):
                self._count_source()
                self._copied[name] = path.read_bytes()
            elif self._has_room_for(size := path.stat().st_size):
                self._copied[name] = path.read_bytes()
                self._other_files, self._other_bytes = self._other_files + 1, self._other_bytes + size
            else:
                self._linked.append(name)
        except OSError:
            self._linked.append(name)  # a trial that needs it then gets the real reason

    def _has_room_for(self, size: int) -> bool:
        within_budget = self._other_files < _MOST_FILES_COPIED and self._other_bytes + size <= _MOST_BYTES_COPIED
        return size <= _LARGEST_COPIED and within_budget

    def _count_source(self) -> None:
        self._sources += 1
        if self._sources > _MOST_SOURCES:
            raise InputError(
                f"{self.root} holds more than {_MOST_SOURCES:,} source files. "
                "Give the folder of the trial's own code after the config."
            )


def _read_detignore(file: Path) -> pathspec.GitIgnoreSpec:
    try:
        lines = file.read_text("utf-8-sig", "surrogateescape").splitlines() if file.exists() else []
        return pathspec.GitIgnoreSpec.from_lines(lines)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {file}: {error}. Its lines are those of a .gitignore.") from None


def _by_name(includes: Iterable[Path], root: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in (Path(os.path.abspath(each.expanduser())) for each in includes):  # noqa: PTH100 (a link keeps its name)
        if not path.exists():
            raise InputError(f"Cannot include {path}, which does not exist.")
        if path.parent != root and (path.name in found or os.path.lexists(root / path.name)):
            raise InputError(f"Cannot include {path}, since the code already has a {path.name}. Rename one.")
        found |= {} if path.parent == root else {path.name: path}
    return found


def _link_digest(path: Path) -> str:
    try:
        status = path.stat()
    except OSError:
        return "link"
    return f"link {status.st_size} {status.st_mtime_ns}" if stat.S_ISREG(status.st_mode) else "link"


def _is_data(folder: Path) -> bool:
    """Whether to link a folder whole: it is hidden, unreadable, an environment, or bulk without Python."""
    if folder.name.startswith(".") or not os.access(folder, os.R_OK | os.X_OK):
        return True
    if any(os.path.lexists(folder / mark) for mark in _ENVIRONMENT_MARKS):
        return True
    seen, pending = 0, deque([str(folder)])
    for _ in range(_MOST_FOLDERS_SEARCHED):
        if not pending or seen > 100 * _BULK_ENTRIES:
            break
        try:
            entries = list(os.scandir(pending.popleft()))
        except OSError:
            continue
        if any(entry.name.endswith(".py") or entry.name == MARKER for entry in entries):
            return False
        seen += len(entries)
        if len(entries) < _BULK_ENTRIES:  # a folder of data may lie beside one of code, but rarely above it
            pending.extend(entry.path for entry in entries if entry.is_dir(follow_symlinks=False))
    return seen >= _BULK_ENTRIES
