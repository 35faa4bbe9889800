"""`core_context.checkpoint`: folders that a script fills and reads itself."""

import contextlib
import enum
import logging
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from harness.checkpoint.errors import CheckpointNotFound
from harness.checkpoint.format import script_folder
from harness.checkpoint.format.file_names import MANIFEST_FILE, is_uuid
from harness.checkpoint.stores.local import Storage
from harness.checkpoint.tools.determined_files import add_determineds_files
from harness.integrations.checkpoint_lookup import is_trusted, resolve_checkpoint
from harness.integrations.core.attempt_client import AttemptClient
from harness.integrations.core.train import as_steps, in_jsons_types
from harness.protocol.events import BY_SCRIPT, CheckpointDropped, CheckpointSaved, UploadBegun
from harness.protocol.side_files.metadata import Metadata
from harness.ranks import Ranks
from harness.store.home import Home
from harness.system.files import make_folder_durably, sync, sync_tree, uncached
from harness.training.state import object_store

_log = logging.getLogger("harness")
_Selector = Callable[[str], bool] | None
_PathLike = str | os.PathLike[str]


class DownloadMode(enum.Enum):
    """Both modes give each rank the files, and neither needs the other ranks to take part."""

    LocalWorkersShareDownload = "LOCAL_WORKERS_SHARE_DOWNLOAD"
    NoSharedDownload = "NO_SHARED_DOWNLOAD"


_SHARED = DownloadMode.LocalWorkersShareDownload


class CheckpointContext:
    def __init__(self, client: AttemptClient | None, ranks: Ranks, storage: Path) -> None:
        self._client = client
        self._ranks = ranks
        self._storage = Storage(storage)

    @contextlib.contextmanager
    def store_path(
        self, metadata: Mapping[str, Any] | None = None, *, shard: bool = False
    ) -> Iterator[tuple[Path, str]]:
        """Yield a folder to fill and its uuid. It counts once the block ends. With `shard`, every rank must call."""
        if self._ranks.rank and not shard:
            raise RuntimeError(f"Rank {self._ranks.rank} stored a checkpoint. Leave it to rank 0, or pass shard=True.")
        ranks, name = self._ranks if shard else Ranks(), str(uuid.uuid4())
        if ranks.rank == 0:
            with self._storage.explaining():
                if self._client is not None:
                    self._storage.make()
                make_folder_durably(self._storage.path_of(name))
        folder = uncached(self._storage.path_of(name := ranks.broadcast(name)))
        try:
            yield folder, name
            sync_tree(folder)  # on each machine, since each has its own unwritten pages
            merged = _merged(ranks.allgather(in_jsons_types(metadata or {})))
            if ranks.rank == 0:
                self._commit(folder, merged)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        ranks.broadcast(None)

    def _commit(self, folder: Path, metadata: dict[str, Any]) -> None:
        client = self._client
        if client is not None and "steps_completed" not in metadata:
            raise ValueError('A checkpoint needs its position. Pass metadata={"steps_completed": n}.')
        steps = as_steps(metadata.get("steps_completed", 0))
        with self._storage.explaining():
            size = script_folder.seal(folder, metadata)
            sync(folder)
        if client is None:
            _log.info("Checkpoint: %s", folder)
            return
        Metadata(client.folder.trial_folder).write(folder.name, metadata)
        if client.spec.upload_to is not None:
            client.emit(UploadBegun(folder.name))
            object_store.upload(client.spec, folder, is_needed=True, on_progress=lambda: None)
        client.emit(CheckpointSaved(folder.name, steps, size, BY_SCRIPT))
        client.steps = max(client.steps, steps)

    def upload(
        self,
        ckpt_dir: _PathLike | None,
        metadata: Mapping[str, Any] | None = None,
        *,
        shard: bool = False,
        selector: _Selector = None,
    ) -> str:
        """Copy a folder's files, or those whose relative paths `selector` accepts, into a new checkpoint."""
        if (ckpt_dir is not None or not shard) and not (ckpt_dir and Path(ckpt_dir).is_dir()):
            raise FileNotFoundError(f"upload() was given {ckpt_dir}, which is no folder.")
        source = None if ckpt_dir is None else Path(ckpt_dir).resolve()
        own = {name: path for name, path in script_folder.files_in(source) if _takes(selector, name)} if source else {}
        with self.store_path(metadata, shard=shard) as (folder, name):
            _copy(self._share_of(own) if shard else own, folder)
        return name

    def _share_of(self, own: dict[str, Path]) -> dict[str, Path]:
        """Return the files that this rank uploads. Several ranks may offer one file, if its content is the same."""
        offered = self._ranks.allgather(set(own))
        repeated = {name for name in own if sum(name in names for names in offered) > 1}
        checksums = self._ranks.allgather({name: script_folder.checksum_of(own[name]) for name in repeated})
        for name in sorted({name for each in checksums for name in each}):
            if len({each[name] for each in checksums if name in each}) > 1:
                raise RuntimeError(f"Several ranks upload a different {name}. Give each rank's file a name of its own.")
        return {
            name: path for name, path in own.items() if not any(name in each for each in offered[: self._ranks.rank])
        }

    @contextlib.contextmanager
    def restore_path(
        self, storage_id: str, download_mode: DownloadMode = _SHARED, *, selector: _Selector = None
    ) -> Iterator[Path]:
        """Yield the checkpoint's folder, which must be read within the block."""
        with self._found(storage_id) as folder:
            if script_folder.is_sealed(folder) or not (folder / MANIFEST_FILE).exists():
                yield folder
                return
            with tempfile.TemporaryDirectory(dir=Home.open().root) as scratch:  # A PyTorchTrial saved this checkpoint.
                for entry in folder.iterdir():
                    Path(scratch, entry.name).symlink_to(entry)
                add_determineds_files(
                    Path(scratch), trust_pickle=is_trusted(folder, self._client.spec if self._client else None)
                )
                yield Path(scratch)

    def download(
        self, storage_id: str, ckpt_dir: _PathLike, download_mode: DownloadMode = _SHARED, *, selector: _Selector = None
    ) -> None:
        with self.restore_path(storage_id) as folder:
            Path(ckpt_dir).mkdir(parents=True, exist_ok=True)
            _copy(
                {name: path for name, path in script_folder.files_in(folder) if _takes(selector, name)}, Path(ckpt_dir)
            )

    def get_metadata(self, storage_id: str) -> dict[str, Any]:
        if (
            self._client
            and is_uuid(storage_id)
            and (noted := Metadata(self._client.folder.trial_folder).read(storage_id))
        ):
            return noted
        with self.restore_path(storage_id) as folder:
            return script_folder.read_metadata(folder)

    def delete(self, storage_id: str) -> None:
        """Delete one of this trial's checkpoints."""
        client = self._client
        is_known = is_uuid(storage_id) and uncached(self._storage.path_of(storage_id)).is_dir()
        if not (is_known or (client and is_uuid(storage_id) and Metadata(client.folder.trial_folder).read(storage_id))):
            raise CheckpointNotFound(f"This trial has no checkpoint {storage_id}. Give a uuid that it has stored.")
        if client is None:
            self._storage.delete(storage_id)
            return
        client.emit(CheckpointDropped(storage_id, is_damaged=False))
        self._storage.discard(storage_id)  # The scheduler deletes whatever stays.

    def _found(self, storage_id: str) -> contextlib.AbstractContextManager[Path]:
        return resolve_checkpoint(
            os.fspath(storage_id), self._client.spec if self._client else None, self._storage.folder
        )


def _takes(selector: _Selector, name: str) -> bool:
    return selector is None or selector(name)


def _copy(files: Mapping[str, Path], folder: Path) -> None:
    """Copy the files so that each appears whole, since several ranks may download to one place."""
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Path(shutil.copy(path, (folder / name).with_name(f".{uuid.uuid4().hex}"))).rename(folder / name)


def _merged(everyones: list[dict[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for key, value in (item for metadata in everyones for item in metadata.items()):
        if isinstance(value, dict) and isinstance(merged.get(key), dict):
            merged[key] = _merged([merged[key], value])
        elif repr(merged.setdefault(key, value)) != repr(value):  # as text, NaN equals itself
            raise RuntimeError(f"The ranks' metadata differ in {key}: {merged[key]!r} and {value!r}. Make them agree.")
    return merged
