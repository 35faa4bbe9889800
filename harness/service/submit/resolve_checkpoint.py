"""Finds the checkpoint that an experiment starts from, and pins it."""

import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.checkpoint.errors import CheckpointError, UntrustedPickle
from harness.checkpoint.format.script_folder import METADATA_FILE, fault_in, is_sealed
from harness.checkpoint.stores.remote import NotInStore, Remote, StoreUnreachable, is_url
from harness.errors import InputError
from harness.protocol.initial_checkpoint import InitialCheckpoint
from harness.scheduler.experiment_storage import runner_for
from harness.service.submit.dependency_check import check_store_library
from harness.service.submit.submission import Submission
from harness.store.store import Store


def settled_start(
    store: Store, submission: Submission, say: Callable[[str], None] = lambda _: None
) -> InitialCheckpoint | None:
    """The start, pinned to one checkpoint that is known to open."""
    start = submission.start
    if start is None:
        return None
    given = start.given or _named_source(store, submission)
    if not is_url(given):
        return _opened(store, submission, start, Path(given), say)
    folder = store.home.downloads / uuid.uuid4().hex
    try:
        path = _download(store, submission, given, folder)
        return _opened(store, submission, start.model_copy(update={"url": given}), path, say)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _named_source(store: Store, submission: Submission) -> str:
    searcher, settings = submission.config.searcher, submission.config.checkpoint_storage
    if searcher.source_trial_id is not None:
        for checkpoint in store.checkpoints(store.trial(searcher.source_trial_id).id):
            return store.location_of(checkpoint)
        raise InputError(f"searcher.source_trial_id: trial {searcher.source_trial_id} has no checkpoint. Name another.")
    name = searcher.source_checkpoint_uuid or ""
    if recorded := store.checkpoint(name):
        return store.location_of(recorded)
    # Where Determined keeps its checkpoints.
    if settings.url or (submission.storage_root and Path(submission.storage_root, name).is_dir()):
        return f"{submission.storage_root}/{name}"
    raise InputError(
        f"searcher.source_checkpoint_uuid: {name} is neither in `harness checkpoint list` nor a folder in "
        "checkpoint_storage. For a checkpoint elsewhere, use --warm-start PATH."
    )


def _download(store: Store, submission: Submission, url: str, folder: Path) -> Path:
    """With the config's credentials for that kind of store, or those that this home used for that very folder."""
    check_store_library(url)
    settings, holder = submission.config.checkpoint_storage, store.remote_holding(url)
    is_same_kind = (settings.url or "").partition(":")[0] == url.partition(":")[0]
    remote = Remote(url=url, access=holder.access if holder else settings.access() if is_same_kind else {})
    target = folder / url.rpartition("/")[2]  # a step's name may be all that tells its position
    try:
        runner_for(submission.config, submission.launch).run("download_newest", remote, str(target))
    except (NotInStore, StoreUnreachable) as error:
        raise InputError(f"Cannot start from that checkpoint. {error}.") from None
    return target / target.name if [entry.name for entry in target.iterdir()] == [target.name] else target


def _opened(
    store: Store, submission: Submission, start: InitialCheckpoint, given: Path, say: Callable[[str], None]
) -> InitialCheckpoint:
    as_it_is = start.model_copy(update={"path": str(given.resolve())})
    is_for_a_command = submission.config.entry.trial_class is None
    if is_for_a_command and is_sealed(given):
        if fault := fault_in(given):
            raise InputError(f"Cannot start from that checkpoint: {fault}.")
        return as_it_is
    try:
        return _opened_by_us(store, start, given, say)
    except InputError:
        if is_for_a_command and (given / METADATA_FILE).exists():  # from Determined's Core API, for a script to read
            return as_it_is
        raise


def _opened_by_us(store: Store, start: InitialCheckpoint, given: Path, say: Callable[[str], None]) -> InitialCheckpoint:
    from harness.checkpoint.restore.find_latest import locate
    from harness.checkpoint.restore.opening import open_checkpoint  # imports torch

    try:
        path, notes = locate(given.resolve())
        recorded = store.checkpoint(path.name)
        location = store.location_of(recorded) if recorded else ""
        is_ours = location == str(path) or (start.url is not None and f"{location}/".startswith(f"{start.url}/"))
        settled: dict[str, Any] = {"path": str(path), "trust_pickle": start.trust_pickle or is_ours}
        try:
            manifest = open_checkpoint(path).manifest  # a trusted pickle is run in the worker, beside its classes
        except UntrustedPickle:
            if not settled["trust_pickle"]:
                raise
            manifest = None
    except CheckpointError as error:
        shown = str(error).replace(str(given), start.url or str(given))
        raise InputError(f"Cannot start from that checkpoint. {shown.rstrip('.')}.") from None
    for note in notes:
        say(note)
    if manifest is not None and start.keeps_position:
        settled |= {"seed": manifest.trial.seed, "threads": manifest.runtime.threads}
    return start.model_copy(update=settled)
