"""The part of an experiment's code that may leave the home, in its checkpoints and in downloads."""

import contextlib
import functools
import io
import json
import os
import stat
import subprocess
import tarfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath

from harness.config.experiment import ExperimentConfig
from harness.config.secrets import Secrets, registry_passwords_in, secrets_of
from harness.snapshots.code_folder import is_source, read_patterns
from harness.snapshots.mentions import Mentions, imported_sources, text_of
from harness.snapshots.snapshot import SnapshotFolder
from harness.system.files import has_appeared, replace_durably

_LARGEST_ARCHIVED = 1 << 20
_MOST_BYTES_ARCHIVED = 8 << 20  # the archive goes into every checkpoint
_GIT_SECONDS = 60
_LARGEST_SHOWN = 1 << 18


def prepare_for_sharing(snapshot: SnapshotFolder, config: ExperimentConfig, original: Callable[[str], Path]) -> None:
    """List the private files, and write the archive without them, unless that has been done.

    `original` gives the path that a file was copied from, where its permissions and its repository are.
    """
    if has_appeared(snapshot.private_list):
        return
    sizes = snapshot.file_sizes()
    originals = {name: original(name) for name in sizes}
    secrets, sources = _secrets_in(snapshot, config), set(filter(is_source, originals))
    imported = imported_sources(snapshot, config)
    # Larger files never go into the archive, and are searched only if they are downloaded.
    searched = sources | {name for name in sizes if sizes[name] <= _LARGEST_ARCHIVED}
    private = {name for name in searched if _holds_secrets(snapshot.code / name, secrets)}
    private |= {name for name in sources - imported if secrets.are_in(text_of(snapshot.code / name))}
    private |= _marked_as_private(originals, imported)
    needed = _needed(snapshot, config, {name: sizes[name] for name in sizes.keys() - private})
    _write_archive({name: snapshot.code / name for name in needed}, secrets, snapshot.archive)
    replace_durably(snapshot.private_list, json.dumps(sorted(private)))


def _secrets_in(snapshot: SnapshotFolder, config: ExperimentConfig) -> Secrets:
    """Return the config's secrets, with the passwords that only the config files in the code still have."""
    small = [name for name, size in snapshot.file_sizes().items() if size <= _LARGEST_ARCHIVED]
    texts = (text_of(snapshot.code / name) for name in small if name.endswith((".yaml", ".yml")))
    return secrets_of(config.as_dict(), [password for text in texts for password in registry_passwords_in(text)])


def archive_sources(sources: Mapping[str, Path], secrets: Secrets, archive: Path) -> None:
    """Write the archive for a script that runs by itself, and so has no snapshot."""
    private = {name for name, file in sources.items() if _holds_secrets(file, secrets)}
    private |= _marked_as_private(sources, set(sources))
    _write_archive({name: file for name, file in sources.items() if name not in private}, secrets, archive)


def write_tarball(snapshot: SnapshotFolder, config: ExperimentConfig, path: Path) -> list[str]:
    """Pack the code as it was submitted, and return the private files that are left out. A link stays a link."""
    private, secrets = set(json.loads(snapshot.private_list.read_text())), _secrets_in(snapshot, config)
    with tarfile.open(path, "w:gz") as archive:
        for name in snapshot.digests():
            file = snapshot.code / name
            if name in private or not os.path.lexists(file):
                continue
            entry = archive.gettarinfo(file, name)
            if entry.size > _LARGEST_ARCHIVED and _holds_secrets(file, secrets):
                private.add(name)
                continue
            content = _shared_content(file, secrets) if entry.isfile() else b""
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return sorted(private)


def text_for_sharing(snapshot: SnapshotFolder, config: ExperimentConfig, name: str) -> str | None:
    """Return a file's text without secrets, or None if it is private, large, a link or no text."""
    file = snapshot.code / name
    if not has_appeared(snapshot.private_list) or name in json.loads(snapshot.private_list.read_text()):
        return None
    if file.is_symlink() or not file.is_file() or file.stat().st_size > _LARGEST_SHOWN:
        return None
    content = _shared_content(file, _secrets_in(snapshot, config))
    return None if b"\0" in content else content.decode(errors="replace")


def _needed(snapshot: SnapshotFolder, config: ExperimentConfig, sizes: Mapping[str, int]) -> Iterator[str]:
    """Yield what building the trial may need: the sources, and the small files that they may lead to."""
    mentions, room = Mentions(snapshot, config), _MOST_BYTES_ARCHIVED
    for size, name in sorted((size, name) for name, size in sizes.items()):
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
    """Return a file's bytes for sharing. A checkpoint needs its sources, so a secret in one is hidden in place."""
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
    routes = {name: [path, *path.parents[: name.count("/")]] for name, path in originals.items()}
    closed = set(filter(_is_owners_only, {step for route in routes.values() for step in route}))
    return {name for name, route in routes.items() if not closed.isdisjoint(route)}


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
    """Return what git ignores, or None if it fails. Only git knows the user's patterns and what it tracks."""
    names = {os.fsencode(path.parent.resolve() / path.name): name for name, path in paths.items()}
    command = ["git", "-C", str(repository), "-c", "core.fsmonitor=false", "check-ignore", "-z", "--stdin"]
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        done = subprocess.run(command, input=b"\0".join(names), capture_output=True, timeout=_GIT_SECONDS, check=False)
        if done.returncode in (0, 1):  # 1 says that it ignores none
            return {names[path] for path in done.stdout.split(b"\0") if path in names}
    return None


def _matched_by_ignore_files(paths: Mapping[str, Path]) -> Iterator[str]:
    """Yield the files that a `.gitignore` matches, for code that was copied without its repository, as to a cluster."""
    patterns_in = functools.cache(read_patterns)
    for name, path in paths.items():
        folders = path.parents[: len(PurePosixPath(name).parts)]  # up to the code's own
        if any(patterns_in(folder / ".gitignore").match_file(path.relative_to(folder)) for folder in folders):
            yield name
