"""Checkpoints that are copied or exported within the home, to be fetched once by an id."""

import contextlib
import io
import shutil
import time
import uuid
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from typing_extensions import TypedDict

from harness.errors import NotFound
from harness.service.downloads import copy_out, is_written_for_determined
from harness.service.queries.checkpoints import kept_checkpoint
from harness.service.shipping import exporting
from harness.store.store import Store

Format = Literal["checkpoint", "safetensors", "torch", "huggingface", "determined"]

_SUFFIXES = {"checkpoint": "", "safetensors": ".safetensors", "torch": ".pt"}
_SECONDS_KEPT = 24 * 3600  # for a file that nobody fetches
_CHUNK = 1 << 20


class Prepared(TypedDict):
    id: str
    name: str
    size: int
    left_out: list[str]
    notes: list[str]


def prepare(store: Store, checkpoint_uuid: str, format_name: Format, model: str | None) -> Prepared:
    """Copy the checkpoint as it is, or export it."""
    checkpoint, file_id = kept_checkpoint(store, checkpoint_uuid), uuid.uuid4().hex
    experiment_id = store.trial(checkpoint.trial_id).experiment_id
    _clear_old_files(store.home.prepared_downloads)
    (folder := store.home.prepared_downloads / str(experiment_id) / file_id).mkdir(parents=True)
    path = (
        folder
        / f"trial-{checkpoint.trial_id}-batch-{checkpoint.batches}{_SUFFIXES.get(format_name, f'-{format_name}')}"
    )
    left_out, notes = list[str](), list[str]()
    try:
        if format_name == "checkpoint":
            copy_out(store, checkpoint_uuid, path, is_written_for_determined(store, experiment_id))
        else:  # This home's own trial has saved it, so its pickles are trusted as they are on a resume.
            written = exporting.export(store.location_of(checkpoint), str(path), format_name, model, trust_pickle=True)
            left_out, notes = written["left_out"], written["notes"]
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    return Prepared(id=file_id, name=PreparedFile(path).name, size=size, left_out=left_out, notes=notes)


def _clear_old_files(shelf: Path) -> None:
    for folder in shelf.glob("*/*"):
        with contextlib.suppress(OSError):
            if folder.stat().st_mtime < time.time() - _SECONDS_KEPT:
                shutil.rmtree(folder)


@dataclass(frozen=True)
class PreparedFile:
    path: Path

    @property
    def name(self) -> str:
        return f"{self.path.name}.zip" if self.path.is_dir() else self.path.name

    def take(self) -> Iterator[bytes]:
        """Yield the file, or the folder as a zip file, and delete it once all has been taken."""
        yield from _zipped(self.path) if self.path.is_dir() else _chunks_of(self.path)
        shutil.rmtree(self.path.parent, ignore_errors=True)


def prepared_file(store: Store, file_id: str) -> PreparedFile:
    for path in store.home.prepared_downloads.glob("*/*/trial-*"):
        if path.parent.name == file_id:
            return PreparedFile(path)
    raise NotFound(f"There is no download {file_id!r}. Each can be fetched once, so prepare it again.")


def _chunks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            yield chunk


class _Pipe(io.RawIOBase):
    """Collects what `zipfile` writes, so that the archive is sent as it is made and takes no room on the disk."""

    def __init__(self) -> None:
        self._written: list[bytes] = []

    def write(self, content: Any) -> int:
        self._written.append(bytes(content))
        return len(content)

    def drain(self) -> bytes:
        written, self._written = self._written, []
        return b"".join(written)


def _zipped(folder: Path) -> Iterator[bytes]:
    pipe = _Pipe()
    with zipfile.ZipFile(pipe, "w") as archive:
        for file in sorted(each for each in folder.rglob("*") if each.is_file()):
            entry = zipfile.ZipInfo.from_file(file, file.relative_to(folder.parent), strict_timestamps=False)
            with archive.open(entry, "w") as packed:
                for chunk in _chunks_of(file):
                    packed.write(chunk)
                    yield pipe.drain()
    yield pipe.drain()
