"""A trial's transfers to and from an object store, each of which waits out an outage."""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path

from harness.checkpoint.stores.remote import Action, NotInStore, Remote, Runner, StoreUnreachable
from harness.protocol.spec import AttemptSpec
from harness.ranks import Ranks
from harness.training.state.saving.storage_wait import patience_for, show_outage

_log = logging.getLogger("harness")


def check(spec: AttemptSpec) -> None:
    """Check that this machine reaches the store. A cluster's nodes often lack the login node's network access."""
    assert spec.upload_to is not None
    _transfer("check", spec.upload_to, None, spec.config.checkpoint_storage.retry_seconds, lambda: None)


def upload(spec: AttemptSpec, folder: Path, is_needed: bool, on_progress: Callable[[], None]) -> bool:
    """Move the folder to the store, and return whether it arrived. If it `is_needed`, an outage raises."""
    assert spec.upload_to is not None
    try:
        _transfer("upload", spec.upload_to / folder.name, folder, patience_for(spec, is_needed), on_progress)
    except StoreUnreachable as error:
        if is_needed:
            raise
        _log.warning("%s This checkpoint is dropped, and training goes on.", error)
        return False
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    return True


def download(spec: AttemptSpec, folder: Path, ranks: Ranks, on_progress: Callable[[], None]) -> str | None:
    """Fetch a checkpoint, and return a fault if the store has lost it. An outage raises. This is a collective."""
    fault, patience = None, spec.config.checkpoint_storage.retry_seconds
    if ranks.rank == 0 and folder.name in spec.downloads:
        try:
            _transfer("download", spec.downloads[folder.name], folder, patience, on_progress)
        except NotInStore as error:
            fault = str(error)
    return ranks.broadcast(fault)


def _transfer(
    action: Action, remote: Remote, folder: Path | None, patience: float, on_progress: Callable[[], None]
) -> None:
    def warn(cause: str) -> None:
        _log.warning("Cannot %s %s: %s. Trying again for up to %g seconds.", action, remote, cause, patience)
        show_outage(f"Cannot reach {remote}: {cause}.")

    arguments = [str(folder)] if folder else []
    runner = Runner(patience=patience)
    try:
        runner.run(action, remote, *arguments, retry_seconds=patience, on_progress=on_progress, on_first_failure=warn)
    except StoreUnreachable as error:
        raise StoreUnreachable(f"{error}. To wait longer, raise checkpoint_storage.retry_seconds.") from None
    show_outage(None)
