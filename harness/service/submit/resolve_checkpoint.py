"""Finds the checkpoint that an experiment starts from, and pins it."""

import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.checkpoint.errors import CheckpointError, UntrustedPickle
from harness.checkpoint.format.script_folder import METADATA_FILE, fault_in, is_sealed
from harness.checkpoint.stores.remote import NotInStore, Remote, StoreUnreachable, is_url
from harness.checkpoint.stores.urls import checked_url, download_checkpoint
from harness.config.experiment import ExperimentConfig
from harness.errors import InputError
from harness.protocol.initial_checkpoint import InitialCheckpoint
from harness.records import Launch
from harness.scheduler.experiment_storage import runner_for
from harness.store.store import Store


def resolve_initial_checkpoint(
    store: Store,
    start: InitialCheckpoint,
    config: ExperimentConfig,
    launch: Launch,
    storage_root: str | None,
    say: Callable[[str], None],
) -> InitialCheckpoint:
    given = start.given or _named_source(store, config, storage_root)
    if not is_url(given):
        return _opened(store, config, start, Path(given), say)
    url, folder = checked_url(given), store.home.downloads / uuid.uuid4().hex
    try:
        path = _download(store, config, launch, url, folder)
        return _opened(store, config, start.model_copy(update={"url": url}), path, say)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _named_source(store: Store, config: ExperimentConfig, storage_root: str | None) -> str:
    searcher, settings = config.searcher, config.checkpoint_storage
    if searcher.source_trial_id is not None:
        if checkpoints := store.checkpoints(store.trial(searcher.source_trial_id).id):
            return store.location_of(checkpoints[0])
        raise InputError(f"searcher.source_trial_id: trial {searcher.source_trial_id} has no checkpoint. Name another.")
    name = searcher.source_checkpoint_uuid or ""
    if recorded := store.checkpoint(name):
        return store.location_of(recorded)
    # This is where Determined keeps its checkpoints.
    if settings.url or (storage_root and Path(storage_root, name).is_dir()):
        return f"{storage_root}/{name}"
    raise InputError(
        f"searcher.source_checkpoint_uuid: {name} is neither in `harness checkpoint list` nor a folder in "
        "checkpoint_storage. For a checkpoint elsewhere, use --warm-start PATH."
    )


def _download(store: Store, config: ExperimentConfig, launch: Launch, url: str, folder: Path) -> Path:
    """Download with the credentials that this home used for that folder, or the config's for that kind of store."""
    settings, holder = config.checkpoint_storage, store.remote_holding(url)
    is_same_kind = (settings.url or "").partition(":")[0] == url.partition(":")[0]
    remote = Remote(url=url, access=holder.access if holder else settings.access() if is_same_kind else {})
    try:
        return download_checkpoint(runner_for(config, launch), remote, folder)
    except (NotInStore, StoreUnreachable) as error:
        raise InputError(f"Cannot start from that checkpoint. {error}.") from None


def _opened(
    store: Store, config: ExperimentConfig, start: InitialCheckpoint, given: Path, say: Callable[[str], None]
) -> InitialCheckpoint:
    as_it_is = start.model_copy(update={"path": str(given.resolve())})
    is_for_a_command = config.entry.is_a_command
    if is_for_a_command and is_sealed(given):
        if fault := fault_in(given):
            raise InputError(f"Cannot start from that checkpoint: {fault}.")
        return as_it_is.model_copy(
            update={"trust_pickle": start.trust_pickle or _is_ours(store, start, given.resolve())}
        )
    try:
        return _opened_by_us(store, start, given, say)
    except InputError:
        if is_for_a_command and (given / METADATA_FILE).exists():  # from Determined's Core API, for a script to read
            return as_it_is
        raise


def _is_ours(store: Store, start: InitialCheckpoint, path: Path) -> bool:
    recorded = store.checkpoint(path.name)
    location = store.location_of(recorded) if recorded else ""
    return location == str(path) or (start.url is not None and f"{location}/".startswith(f"{start.url}/"))


def _opened_by_us(store: Store, start: InitialCheckpoint, given: Path, say: Callable[[str], None]) -> InitialCheckpoint:
    from harness.checkpoint.restore.find_latest import locate
    from harness.checkpoint.restore.opening import open_checkpoint  # imports torch

    try:
        path, notes = locate(given.resolve())
        settled: dict[str, Any] = {
            "path": str(path),
            "trust_pickle": start.trust_pickle or _is_ours(store, start, path),
        }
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
