"""Finds a checkpoint's files from the uuid or path that a script gives."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from harness.checkpoint.errors import CheckpointError, CheckpointNotFound
from harness.checkpoint.format.file_names import is_uuid
from harness.checkpoint.format.integrity import fault_in
from harness.checkpoint.stores.remote import NotInStore
from harness.integrations.trust import attempt_that_saved, is_own_checkpoint
from harness.protocol.spec import AttemptSpec
from harness.store.home import Home, stored_location
from harness.store.local_copy import runner_of, scratch_for_downloads
from harness.system.files import has_appeared, uncached

_fetched: set[Path] = set()  # where this process has downloaded the home's own checkpoints


def latest_checkpoint(spec: AttemptSpec) -> str | None:
    """Return the name of the checkpoint that an attempt begins with."""
    if own := (*spec.script_checkpoints, *spec.checkpoints):
        return own[0].name
    if spec.start is None:
        return None
    return name if is_uuid(name := Path(spec.start.path).name) else spec.start.path


@contextlib.contextmanager
def resolve_checkpoint(name: str, spec: AttemptSpec | None, storage: Path) -> Iterator[Path]:
    """Yield the files of the checkpoint with that uuid or path. What had to be downloaded is gone after the block."""
    nearby = [storage / name, Path(name).expanduser()]
    if spec is not None:
        listed = (*spec.script_checkpoints, *spec.checkpoints, *([Path(spec.start.path)] if spec.start else []))
        nearby = [*(path for path in listed if path.name == name), *nearby]
    if path := next((path for path in nearby if name and has_appeared(path)), None):
        yield path.absolute()
        return
    with scratch_for_downloads() as scratch:
        target = scratch / Path(name).name
        _fetched.add(target)
        yield _from_elsewhere(name, spec, target)


def is_trusted(path: Path, spec: AttemptSpec | None) -> bool:
    """Return whether a checkpoint from `resolve_checkpoint` may have its pickles loaded unasked."""
    start = spec and spec.start
    if start and Path(start.path) == path:
        return start.trust_pickle
    return path in _fetched or is_own_checkpoint(path)


def _saved_in_this_home(uuid: str, target: Path) -> Path | None:
    """Return the folder of any trial's checkpoint, downloading it to `target` if it is on an object store."""
    home = Home.located()
    if (attempt := attempt_that_saved(home, uuid)) is None:
        return None
    spec, folder = AttemptSpec.read(attempt.spec), target
    if spec.upload_to is None:
        folder = home.root / stored_location(spec) / uuid
    else:
        with contextlib.suppress(NotInStore):
            runner_of(spec).run("download", spec.upload_to / uuid, str(target))
    return folder if uncached(folder).is_dir() else None


def _from_elsewhere(name: str, spec: AttemptSpec | None, target: Path) -> Path:
    if is_uuid(name) and (folder := _saved_in_this_home(name, target)):
        if fault := fault_in(folder):
            raise CheckpointError(f"Checkpoint {name} is damaged: {fault}.")
        return folder
    root = spec and spec.config.checkpoint_storage.folder(relative_to=spec.code)
    if root and is_uuid(name) and (root / name).is_dir():  # where Determined keeps them
        return root / name
    raise CheckpointNotFound(f"There is no checkpoint {name}. Give a path, or a uuid from `harness checkpoint list`.")
