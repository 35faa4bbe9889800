"""Where one version of an experiment's code came from: its commit, the command that submitted it, and the packages."""

import importlib.metadata
import os
import platform
import re
import shlex
import socket
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pydantic import BaseModel

from harness.checkpoint.format.manifest import GitState
from harness.config.secrets import Secrets, names_a_credential, override_as_shown
from harness.snapshots.code_folder import CodeFolder, is_source
from harness.snapshots.snapshot import SnapshotFolder
from harness.system.files import has_appeared, replace_durably
from harness.text import HIDDEN

_SECONDS_FOR_GIT = 20


class Provenance(BaseModel):
    git: GitState | None
    command: str
    folder: str  # where the command was given
    host: str
    python: str
    packages: dict[str, str]


def read_provenance(snapshot: SnapshotFolder) -> Provenance | None:
    """Return None for code that release 0.1.0 has copied."""
    file = snapshot.provenance
    return Provenance.model_validate_json(file.read_bytes()) if has_appeared(file) else None


def write_provenance(snapshot: SnapshotFolder, provenance: Provenance) -> None:
    replace_durably(snapshot.provenance, provenance.model_dump_json())


def of_this_process(git: GitState | None, secrets: Secrets) -> Provenance:
    words = [Path(sys.argv[0]).name, *_without_credentials(sys.argv[1:])] if sys.argv else []
    # Of two copies of a package, the one that comes first on the path is the one that is imported.
    found = (each.metadata for each in reversed(list(importlib.metadata.distributions())))
    packages = {
        re.sub(r"[-_.]+", "-", each["Name"]).lower(): each["Version"] for each in found if each and each["Name"]
    }
    return Provenance(
        git=git,
        command=_as_utf8(shlex.join(map(secrets.hide_in_output, words))),
        folder=_as_utf8(str(Path.cwd())),
        host=socket.gethostname(),
        python=platform.python_version(),
        packages=dict(sorted(packages.items())),
    )


def _as_utf8(text: str) -> str:
    return text.encode(errors="replace").decode()


def _without_credentials(words: Sequence[str]) -> Iterator[str]:
    """Hide what the config's secrets do not cover: an override that was overridden, and a script's `--hub-token X`."""

    def takes_a_credential(word: str) -> bool:
        return word.startswith("-") and names_a_credential(word.replace("-", "_"))

    for before, word in zip(["", *words], words, strict=False):
        option, equals, _ = word.partition("=")
        if takes_a_credential(before) and "=" not in before:
            yield HIDDEN
        else:
            yield f"{option}={HIDDEN}" if equals and takes_a_credential(option) else override_as_shown(word)


def git_state(code: CodeFolder) -> GitState | None:
    """Return None if the folder is in no repository, or that has no commit, or git does not answer."""
    try:
        status = _git(code.root, "status", "--porcelain=v2", "--branch", "--untracked-files=no")
        tracked = _git(code.root, "ls-files", "--recurse-submodules")
    except (OSError, subprocess.SubprocessError):
        return None
    headers = dict(line[2:].partition(" ")[::2] for line in status if line.startswith("# "))
    if headers["branch.oid"] == "(initial)":
        return None
    has_changes = any(not line.startswith("# ") for line in status)
    return GitState(
        commit=headers["branch.oid"],
        branch=None if headers["branch.head"] == "(detached)" else _as_utf8(headers["branch.head"]),
        dirty=has_changes or _has_other_sources(code.files, tracked),
    )


def _has_other_sources(files: Iterable[str], tracked: Iterable[str]) -> bool:
    return not set(filter(is_source, files)) <= set(tracked)


def _git(folder: Path, *arguments: str) -> list[str]:
    # A repository's own settings could name a monitor to run, and a lock would get in the way of the user's git.
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", *arguments, "-z"]
    done = subprocess.run(
        command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=_SECONDS_FOR_GIT
    )
    return [os.fsdecode(entry) for entry in done.stdout.split(b"\0") if entry]
