"""From the name of a checkpoint, as a script has it, to its files."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness.checkpoint.errors import CheckpointNotFound
from harness.checkpoint.stores.local import is_uuid
from harness.checkpoint.stores.remote import is_url
from harness.integrations.trust import is_own_checkpoint
from harness.protocol.spec import AttemptSpec
from harness.ranks import Ranks
from harness.service.downloads import copy_out
from harness.store.home import Home
from harness.store.store import Store
from harness.training.state import object_store

_fetched: set[Path] = set()  # where this process has downloaded the home's own checkpoints


def latest_checkpoint(spec: AttemptSpec) -> str | None:
    """The name of the one that an attempt begins with."""
    for path in (*spec.script_checkpoints, *spec.checkpoints):
        return path.name
    if spec.start is None:
        return None
    return name if is_uuid(name := Path(spec.start.path).name) else spec.start.path


@contextlib.contextmanager
def resolve_checkpoint(name: str, spec: AttemptSpec | None, storage: Path) -> Iterator[Path]:
    """A uuid or a path. What had to be downloaded is gone after the block."""
    nearby = [storage / name, Path(name).expanduser()]
    if spec is not None:
        listed = (*spec.script_checkpoints, *spec.checkpoints, *([Path(spec.start.path)] if spec.start else []))
        nearby = [*(path for path in listed if path.name == name), *nearby]
    for path in (path for path in nearby if name and path.exists()):
        yield path.absolute()
        return
    with tempfile.TemporaryDirectory(dir=_downloads()) as scratch:
        target = Path(scratch, Path(name).name)
        _fetched.add(target)
        yield _from_afar(name, spec, target)


def is_trusted(path: Path, spec: AttemptSpec | None) -> bool:
    """Return whether a checkpoint that `found` gave may have its pickles loaded without being asked."""
    start = spec and spec.start
    if start and Path(start.path) == path:
        return start.trust_pickle
    return path in _fetched or is_own_checkpoint(path)


def _downloads() -> Path:
    """In the home, since the temporary folder may be too small."""
    (folder := Home.open().downloads).mkdir(exist_ok=True)
    return folder


def _from_afar(name: str, spec: AttemptSpec | None, target: Path) -> Path:
    with contextlib.closing(Store(Home.open())) as store:
        if recorded := store.checkpoint(name):
            return copy_out(store, name, target) if is_url(recorded.storage) else store.path_of(recorded)
    if spec is not None and spec.upload_to is not None and is_uuid(name):  # so new that it is not yet recorded
        with_it = spec.model_copy(update={"downloads": {name: spec.upload_to / name}})
        if object_store.download(with_it, target, Ranks(), lambda: None) is None:
            return target
    root = spec and spec.config.checkpoint_storage.folder(relative_to=spec.code)
    if root and is_uuid(name) and (root / name).is_dir():  # where Determined keeps them
        return root / name
    raise CheckpointNotFound(f"There is no checkpoint {name}. Give a path, or a uuid from `harness checkpoint list`.")
