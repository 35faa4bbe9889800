"""The part of an experiment's code that may leave the home, in its checkpoints and in downloads."""

import contextlib
import io
import json
import os
import stat
import subprocess
import tarfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath

from harness.config.experiment import ExperimentConfig
from harness.config.secrets import Secrets, registry_passwords_in, secrets_of
from harness.files import replace_durably
from harness.snapshots.code_folder import is_source, read_patterns
from harness.snapshots.mentions import Mentions, imported_sources, text_of
from harness.snapshots.snapshot import SnapshotFolder

_LARGEST_ARCHIVED = 1 << 20
_MOST_BYTES_ARCHIVED = 8 << 20  # the archive goes into every checkpoint
_GIT_SECONDS = 60


def prepare_for_sharing(snapshot: SnapshotFolder, config: ExperimentConfig, original: Callable[[str], Path]) -> None:
    """List the private files, and write the archive without them, unless that has been done.

    `original` gives the path that a file was copied from, where its permissions and its repository are.
    """
    if snapshot.private_list.exists():
        return
    originals = {name: original(name) for name in snapshot.copied() if (snapshot.code / name).is_file()}
    secrets, sources = _secrets_in(snapshot, config), set(filter(is_source, originals))
    imported = imported_sources(snapshot, config)
    # Larger files never go into the archive, and are searched only if they are downloaded.
    searched = sources | {name for name in originals if (snapshot.code / name).stat().st_size <= _LARGEST_ARCHIVED}
    private = {name for name in searched if _holds_secrets(snapshot.code / name, secrets)}
    private |= {name for name in sources - imported if secrets.are_in(text_of(snapshot.code / name))}
    private |= _marked_as_private(originals, imported)
    needed = _needed(snapshot, config, originals.keys() - private)
    _write_archive({name: snapshot.code / name for name in needed}, secrets, snapshot.archive)
    replace_durably(snapshot.private_list, json.dumps(sorted(private)))


def _secrets_in(snapshot: SnapshotFolder, config: ExperimentConfig) -> Secrets:
    """Return the config's secrets, with the passwords that only the config files in the code still have."""
    files = (snapshot.code / name for name in snapshot.copied() if name.endswith((".yaml", ".yml")))
    texts = (text_of(file) for file in files if file.is_file() and file.stat().st_size <= _LARGEST_ARCHIVED)
    return secrets_of(config.as_dict(), [password for text in texts for password in registry_passwords_in(text)])


def archive_sources(sources: Mapping[str, Path], secrets: Secrets, archive: Path) -> None:
    """Write the archive for a script that runs by itself, and so has no snapshot."""
    private = _marked_as_private(sources, set(sources)) | {
        name for name, file in sources.items() if _holds_secrets(file, secrets)
    }
    _write_archive({name: file for name, file in sources.items() if name not in private}, secrets, archive)


def write_tarball(snapshot: SnapshotFolder, config: ExperimentConfig, path: Path) -> list[str]:
    """Pack the code as it was submitted, and return the private files that are left out. A link stays a link."""
    private, secrets = set(json.loads(snapshot.private_list.read_text())), _secrets_in(snapshot, config)
    with tarfile.open(path, "w:gz") as archive:
        for name in snapshot.digests():
            if name in private or not os.path.lexists(file := snapshot.code / name):
                continue
            entry = archive.gettarinfo(file, name)
            if entry.size > _LARGEST_ARCHIVED and _holds_secrets(file, secrets):
                private.add(name)
                continue
            content = _shared_content(file, secrets) if entry.isfile() else b""
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return sorted(private)


def _needed(snapshot: SnapshotFolder, config: ExperimentConfig, names: Iterable[str]) -> Iterator[str]:
    """Yield what building the trial may need: the sources, and the small files that they may lead to."""
    mentions, room = Mentions(snapshot, config), _MOST_BYTES_ARCHIVED
    for size, name in sorted(((snapshot.code / name).stat().st_size, name) for name in names):
        if is_source(name):
            yield name
        elif size <= min(room, _LARGEST_ARCHIVED) and mentions.may_lead_to(name):
            room -= size
            yield name


def _write_archive(files: Mapping[str, Path], secrets: Secrets, path: Path) -> None:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, file in sorted(files.items()):
            entry = zipfile.ZipInfo(name)  # without a time, so that the same code gives the same bytes
            entry.external_attr = 0o644 << 16
            archive.writestr(entry, _shared_content(file, secrets), zipfile.ZIP_DEFLATED)
    replace_durably(path, content.getvalue())


def _marked_as_private(originals: Mapping[str, Path], imported: set[str]) -> set[str]:
    private, sources = set(filter(_is_hidden, originals)), set(filter(is_source, originals))
    for marked in (_ignored_by_git(originals), _only_for_their_owner(originals)):
        # Where all the code has a mark, as under `umask 077` or in an ignored folder, the trial's own modules are kept.
        private |= marked - imported if sources <= marked else marked
    return private


def _shared_content(file: Path, secrets: Secrets) -> bytes:
    """A checkpoint cannot do without a source file, so a secret in one is hidden and the rest is kept."""
    if not is_source(file.name):
        return file.read_bytes()
    return secrets.hide(file.read_bytes().decode(errors="surrogateescape")).encode(errors="surrogateescape")


def _holds_secrets(file: Path, secrets: Secrets) -> bool:
    text = text_of(file)
    return "registry_auth" in text if is_source(file.name) else secrets.may_be_in(text)


def _is_hidden(name: str) -> bool:
    return not name.isprintable() or any(part.startswith(".") for part in PurePosixPath(name).parts)


def _only_for_their_owner(originals: Mapping[str, Path]) -> set[str]:
    """Return the files that others cannot read, or cannot reach through a folder below the code's own."""
    ways = {name: [path, *path.parents[: name.count("/")]] for name, path in originals.items()}
    closed = set(filter(_is_owners_only, {step for way in ways.values() for step in way}))
    return {name for name, way in ways.items() if not closed.isdisjoint(way)}


def _is_owners_only(path: Path) -> bool:
    try:
        return not path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH)
    except OSError:
        return False


def _ignored_by_git(originals: Mapping[str, Path]) -> set[str]:
    by_repository: dict[Path | None, dict[str, Path]] = {}
    repositories = {folder: _repository_of(folder.resolve()) for folder in {path.parent for path in originals.values()}}
    for name, path in originals.items():
        by_repository.setdefault(repositories[path.parent], {})[name] = path
    ignored = set()
    for repository, paths in by_repository.items():
        by_git = _ask_git(repository, paths) if repository else None
        ignored |= set(_matched_by_ignore_files(paths)) if by_git is None else by_git
    return ignored


def _repository_of(folder: Path) -> Path | None:
    return next((each for each in (folder, *folder.parents) if os.path.lexists(each / ".git")), None)


def _ask_git(repository: Path, paths: Mapping[str, Path]) -> set[str] | None:
    """Return None if git is missing or refuses. Only git knows the user's own patterns, and which files it tracks."""
    names = {os.fsencode(path.parent.resolve() / path.name): name for name, path in paths.items()}
    command = ["git", "-C", str(repository), "-c", "core.fsmonitor=false", "check-ignore", "-z", "--stdin"]
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        done = subprocess.run(command, input=b"\0".join(names), capture_output=True, timeout=_GIT_SECONDS, check=False)
        if done.returncode in (0, 1):  # 1 says that it ignores none
            return {names[path] for path in done.stdout.split(b"\0") if path in names}
    return None


def _matched_by_ignore_files(paths: Mapping[str, Path]) -> Iterator[str]:
    """A folder that was copied without its repository, as to a cluster, still says what is not to be shared."""
    folders = {folder for name, path in paths.items() for folder in _folders_within_the_code(name, path)}
    patterns = {folder: read_patterns(folder / ".gitignore") for folder in folders}
    for name, path in paths.items():
        if any(patterns[each].match_file(path.relative_to(each)) for each in _folders_within_the_code(name, path)):
            yield name


def _folders_within_the_code(name: str, path: Path) -> Iterable[Path]:
    return path.parents[: len(PurePosixPath(name).parts)]
