"""From the name of a checkpoint, as a script has it, to its files."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness.checkpoint.errors import CheckpointError, CheckpointNotFound
from harness.checkpoint.format.integrity import fault_in
from harness.checkpoint.stores.local import is_uuid
from harness.integrations.trust import attempt_that_saved, is_own_checkpoint
from harness.protocol.spec import AttemptSpec
from harness.ranks import Ranks
from harness.store.home import Home, stored_location
from harness.training.state import object_store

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
    if path := next((path for path in nearby if name and path.exists()), None):
        yield path.absolute()
        return
    with tempfile.TemporaryDirectory(dir=_downloads()) as scratch:
        target = Path(scratch, Path(name).name)
        _fetched.add(target)
        yield _from_elsewhere(name, spec, target)


def is_trusted(path: Path, spec: AttemptSpec | None) -> bool:
    """Return whether a checkpoint from `resolve_checkpoint` may have its pickles loaded unasked."""
    start = spec and spec.start
    if start and Path(start.path) == path:
        return start.trust_pickle
    return path in _fetched or is_own_checkpoint(path)


def _downloads() -> Path:
    """Return a folder in the home, since the temporary folder may be too small."""
    (folder := Home.open().downloads).mkdir(exist_ok=True)
    return folder


def _from_elsewhere(name: str, spec: AttemptSpec | None, target: Path) -> Path:
    home = Home.located()
    if is_uuid(name) and (attempt := attempt_that_saved(home, name)):
        savers_spec = AttemptSpec.read(attempt.spec)
        if savers_spec.upload_to is not None:
            with_it = savers_spec.model_copy(update={"downloads": {name: savers_spec.upload_to / name}})
            if object_store.download(with_it, target, Ranks(), lambda: None) is None:
                if fault := fault_in(target):
                    raise CheckpointError(f"Checkpoint {name} is damaged: {fault}.")
                return target
        elif (folder := home.root / stored_location(savers_spec) / name).is_dir():
            return folder
    root = spec and spec.config.checkpoint_storage.folder(relative_to=spec.code)
    if root and is_uuid(name) and (root / name).is_dir():  # where Determined keeps them
        return root / name
    raise CheckpointNotFound(f"There is no checkpoint {name}. Give a path, or a uuid from `harness checkpoint list`.")
