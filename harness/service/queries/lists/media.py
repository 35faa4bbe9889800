"""The images and texts that a trial has written for TensorBoard."""

import functools
import os
import struct
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

import xxhash
from typing_extensions import TypedDict

from harness.errors import NotFound
from harness.records import Page
from harness.service.queries.views import Listing
from harness.snapshots.working_folder import WorkingFolder
from harness.store.store import Store
from harness.text import printable

Kind = Literal["image", "text"]

_HEADER, _FOOTER_SIZE = struct.Struct("<QI"), 4  # A record is its length, a checksum, an event and another checksum.
_IMAGE_TYPES = {b"\x89PNG": "image/png", b"\xff\xd8\xff": "image/jpeg", b"GIF8": "image/gif"}
_LONGEST_TEXT = 100_000


class MediaItem(TypedDict):
    id: str
    step: int
    text: str | None  # An image has none, and is fetched by its id.


class MediaSeries(TypedDict):
    tag: str
    kind: Kind
    count: int
    latest: MediaItem


class _Entry(NamedTuple):
    """Where one value lies. An entry without a kind marks a resume, which supersedes what came from its step on."""

    kind: Kind | None
    tag: str
    step: int
    file: Path
    offset: int
    number: int  # among its event's values

    @property
    def id(self) -> str:
        return xxhash.xxh3_64_hexdigest(os.fsencode(f"{self.file} {self.offset} {self.number}"))


def series(store: Store, trial_id: int, page: Page) -> Listing[MediaSeries]:
    found = sorted(_entries_by_tag(store, trial_id).items())
    items = [
        MediaSeries(tag=tag, kind=kind, count=len(entries), latest=_item_of(store, trial_id, entries[-1]))
        for (kind, tag), entries in page.of(found)
    ]
    return Listing(items=items, total=len(found))


def items_of(store: Store, trial_id: int, kind: Kind, tag: str, page: Page) -> Listing[MediaItem]:
    """Return what was written under one tag, oldest first."""
    entries = _entries_by_tag(store, trial_id).get((kind, tag), [])
    return Listing(items=[_item_of(store, trial_id, entry) for entry in page.of(entries)], total=len(entries))


def image(store: Store, trial_id: int, image_id: str) -> tuple[bytes, str]:
    """Return an image and its media type. Bytes of any other kind are refused, since a browser might run them."""
    entries = (entry for own in _entries_by_tag(store, trial_id).values() for entry in own if entry.kind == "image")
    if entry := next((entry for entry in entries if entry.id == image_id), None):
        content: bytes = _value_at(entry).image.encoded_image_string
        if media_type := next((name for start, name in _IMAGE_TYPES.items() if content.startswith(start)), None):
            return content, media_type
    raise NotFound(f"Trial {trial_id} has no PNG, JPEG or GIF with the id {image_id!r}. Take one from its media.")


def _item_of(store: Store, trial_id: int, entry: _Entry) -> MediaItem:
    text = None
    if entry.kind == "text":
        text = b"\n".join(_value_at(entry).tensor.string_val).decode(errors="replace")
        text = printable(store.experiment_of(trial_id).secrets.hide_in_output(text).replace("\r\n", "\n"))
        if len(text) > _LONGEST_TEXT:
            text = f"{text[:_LONGEST_TEXT]}\n({len(text) - _LONGEST_TEXT:,} more characters are left out)"
    return MediaItem(id=entry.id, step=entry.step, text=text)


def _entries_by_tag(store: Store, trial_id: int) -> dict[tuple[Kind, str], list[_Entry]]:
    found: dict[tuple[Kind, str], list[_Entry]] = {}
    for run, files in _runs_of(store, trial_id):
        kept: list[_Entry] = []
        for entry in (entry for file in files for entry in _index_of(file, file.stat().st_ino).entries()):
            if entry.kind is None:
                kept = [each for each in kept if each.step < entry.step]
            else:
                kept.append(entry)
        for entry in kept:
            assert entry.kind is not None
            found.setdefault((entry.kind, str(run / entry.tag) if run.parts else entry.tag), []).append(entry)
    return found


def _runs_of(store: Store, trial_id: int) -> Iterator[tuple[Path, list[Path]]]:
    """Yield each folder that has event files, oldest file first. A script's own logger writes where the script runs."""
    experiment = store.experiment_of(trial_id)
    working = WorkingFolder(store.home.trial(experiment.id, trial_id)).path
    came_with_the_code = {working / name for name in store.home.snapshot_of(experiment).digests()}
    for root in (store.home.tensorboard(experiment.id, trial_id), working):
        for folder, _, names in os.walk(root):
            files = (Path(folder, name) for name in sorted(names) if "tfevents" in name)
            if own := [f for f in files if f.is_file() and not f.is_symlink() and f not in came_with_the_code]:
                yield Path(folder).relative_to(root), own


class _Index:
    """Remembers how far a file has been read, since it may hold millions of scalars and only ever grows."""

    def __init__(self, file: Path) -> None:
        self._file, self._end = file, 0
        self._entries: list[_Entry] = []
        self._lock = threading.Lock()

    def entries(self) -> list[_Entry]:
        with self._lock, self._file.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(self._end)
            while (event := _next_event(file, size)) is not None:
                if event.HasField("session_log") and event.session_log.status == event.session_log.START:
                    self._entries.append(_Entry(None, "", event.step, self._file, self._end, 0))
                for number, value in enumerate(event.summary.value):
                    if value.HasField("image") or value.metadata.plugin_data.plugin_name == "text":
                        kind: Kind = "image" if value.HasField("image") else "text"
                        tag = value.tag.removesuffix("/text_summary")
                        self._entries.append(_Entry(kind, tag, event.step, self._file, self._end, number))
                self._end = file.tell()
            return list(self._entries)


@functools.lru_cache(maxsize=1024)
def _index_of(file: Path, _inode: int) -> _Index:
    return _Index(file)


def _next_event(file: BinaryIO, size: int) -> Any:
    """Return the next event, or None where the file ends, is still being written, or was torn by a kill."""
    from google.protobuf.message import DecodeError  # Late imports keep the dashboard quick to start.
    from tensorboard.compat.proto.event_pb2 import Event

    if len(header := file.read(_HEADER.size)) < _HEADER.size:
        return None
    length = _HEADER.unpack(header)[0]
    if length + _FOOTER_SIZE > size - file.tell():
        return None
    try:
        return Event.FromString(file.read(length + _FOOTER_SIZE)[:length])
    except DecodeError:
        return None


def _value_at(entry: _Entry) -> Any:
    with entry.file.open("rb") as file:
        file.seek(entry.offset)
        return _next_event(file, os.fstat(file.fileno()).st_size).summary.value[entry.number]
