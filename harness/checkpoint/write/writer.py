"""Saves checkpoints, one at a time, while training goes on. Every rank has a writer, and they act together."""

import contextlib
import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from harness.checkpoint.errors import StorageError
from harness.checkpoint.format import shards
from harness.checkpoint.format.encoding import dtype_name
from harness.checkpoint.format.file_names import MANIFEST_FILE
from harness.checkpoint.format.manifest import CODE_FILE, Description, FileEntry
from harness.checkpoint.format.rank_index import index_file
from harness.checkpoint.format.tensor_file import write_tensor_file
from harness.checkpoint.stores.file_access import DIRECT, FileAccess
from harness.checkpoint.stores.local import Storage
from harness.checkpoint.write.assembly import Contribution, Layout, Written, assemble
from harness.checkpoint.write.reuse import SPARE, FileReuse, TensorFile, link
from harness.checkpoint.write.staging import Staging
from harness.checkpoint.write.write_plan import EncodedState, Placement, find_duplicates
from harness.ranks import Ranks, combined, first_of
from harness.system.files import uncached, write_durably

_log = logging.getLogger("harness")
_CODE_WORTH_LINKING_BYTES = 1 << 19


@dataclass(frozen=True)
class SaveGroup:
    ranks: Ranks = dataclasses.field(default_factory=Ranks)  # a group that nothing else uses during a save
    committer: int = 0
    files: FileAccess = DIRECT
    on_progress: Callable[[], None] = lambda: None


@dataclass(frozen=True)
class _Job:
    description: Description
    state: EncodedState  # with the tensors that this rank holds in memory: its shards, or copies of them
    layouts: dict[str, Layout]
    corners: dict[str, list[int]]
    is_last: bool = False  # of this attempt, which may be in a hurry to end


class CheckpointWriter:
    def __init__(
        self,
        storage: Storage,
        code_archive: Path,
        group: SaveGroup | None = None,
        device: torch.device | None = None,
        reuses: bool = True,
    ) -> None:
        self._storage = storage
        self._code_archive = code_archive
        self._group = group = group or SaveGroup()
        self._staging = Staging(group.ranks.local_size, device or torch.device("cpu"))
        self.gpu = self._staging.gpu
        self.reuse = FileReuse(group.ranks.rank, group.ranks.size) if reuses and group.files is DIRECT else None
        self.seconds_writing = 0.0  # of the last save
        self._preparing: Future[None] | None = None
        self._stop_preparing = threading.Event()
        self._code_files: list[Path] = []  # of the last two saves
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint-writer")
        self._in_flight: Future[object] | None = None
        self._said_no_memory = False

    def prepare(self, size: int) -> None:
        """Reserve memory for a copy of about that size in the background, so that the first save is no slower."""
        if self._in_flight is None:
            self._preparing = self._thread.submit(self._staging.prepare, size, self._stop_preparing)

    def write(self, description: Description, state: EncodedState, is_last: bool = False) -> Path:
        """Save this rank's share straight from the live tensors, and return the committed folder."""
        self.wait()
        return self._write(dataclasses.replace(_job(description, state), is_last=is_last))

    def write_in_background(
        self,
        description: Description,
        state: EncodedState,
        then: Callable[[Path | None], object],
        only_stepped: Set[int] = frozenset(),
        retrying: Callable[[Callable[[], Path]], Path | None] = lambda write: write(),
    ) -> None:
        """Return once the tensors are copied. `retrying` makes the write, as often as it sees fit.

        `then` gets the committed folder, or None if `retrying` has given up or a GPU's copy was torn.
        """
        self.wait()
        job = _job(description, state)
        copies = self._staging.copy(job.state.tensors, only_stepped)
        if copies is None:
            if not self._said_no_memory:
                _log.warning("There is no memory for a copy of the state, so training waits for each save.")
                self._said_no_memory = True
            then(self._write_unless_torn(job, retrying))
            return
        job = dataclasses.replace(job, state=dataclasses.replace(state, tensors=copies))
        self._in_flight = self._thread.submit(lambda: then(self._write_unless_torn(job, retrying)))

    def _write_unless_torn(self, job: _Job, retrying: Callable[[Callable[[], Path]], Path | None]) -> Path | None:
        is_whole = self.gpu is None or combined(self._group.ranks, self.gpu.finish(), all)
        return retrying(lambda: self._write(job)) if is_whole else None

    def is_busy(self) -> bool:
        """Return whether a save is in flight. Raise the error of one that has failed."""
        if self._in_flight is not None and self._in_flight.done():
            self.wait()
        return self._in_flight is not None

    def wait(self) -> None:
        preparing, in_flight, self._preparing, self._in_flight = self._preparing, self._in_flight, None, None
        if preparing is not None:
            self._stop_preparing.set()
            preparing.result()
            self._stop_preparing.clear()
        if in_flight is not None:
            in_flight.result()

    def release(self) -> None:
        """Finish the save in flight, and free the memory that saves copy into."""
        self.wait()
        self._staging.release()

    def _write(self, job: _Job) -> Path:
        """Write and commit the checkpoint. If the storage fails any rank, all raise its error, and may try again."""
        ranks, uuid, began = self._group.ranks, job.description.uuid, time.monotonic()
        commits, folder = ranks.rank == self._group.committer, self._storage.partial_path_of(uuid)
        try:
            with self._together():
                if commits:
                    self._storage.begin(uuid)
            writers = find_duplicates(job.state.tensors, job.layouts, ranks)
            with self._together():
                try:
                    if self._group.files.is_direct:
                        uncached(folder)  # Another machine may have made it, and the folders above it.
                    files = self._write_tensors(job, folder, writers)
                    contribution = self._write_index(job, folder, files, writers)
                finally:
                    self._group.files.finish_writing()
            contributions = ranks.gather(contribution, to=self._group.committer)
            with self._together():  # It counts on no rank before it is committed.
                if contributions is not None:
                    code = self._write_code(folder / CODE_FILE)
                    manifest = assemble(job.description, contributions, {CODE_FILE: code})
                    write_durably(folder / MANIFEST_FILE, [manifest.to_bytes()])
                    self._storage.commit(uuid)
        except BaseException:
            if commits:
                self._storage.discard(uuid)
            raise
        if self.reuse is not None:
            self.reuse.note_saved(self._storage.path_of(uuid), files)
        self._code_files = [*self._code_files[-1:], self._storage.path_of(uuid) / CODE_FILE]
        self.seconds_writing = time.monotonic() - began
        return self._storage.path_of(uuid)

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        """Wait until every rank is through the block, and raise the first error that the storage gave any."""
        own = None
        try:
            with self._storage.explaining():
                yield
        except StorageError as error:
            own = error
        if first := first_of(self._group.ranks, own):
            raise first

    def _write_code(self, path: Path) -> FileEntry:
        code = self._code_archive.read_bytes()
        before_last = self._code_files[0] if len(self._code_files) == 2 else None  # neighbours share no file
        is_large = self.reuse is not None and len(code) > _CODE_WORTH_LINKING_BYTES
        if not (is_large and before_last and link(before_last, path) and path.read_bytes() == code):
            path.unlink(missing_ok=True)
            write_durably(path, [code])
        return FileEntry.of_whole(code)

    def _write_tensors(self, job: _Job, folder: Path, writers: Mapping[str, str]) -> dict[str, TensorFile]:
        left = {name: tensor for name, tensor in job.state.tensors.items() if writers.get(name, name) == name}
        files = self.reuse.link(left, folder) if self.reuse else {}
        left = {name: each for name, each in left.items() if not any(name in file.chunks for file in files.values())}
        apart = self.reuse.set_apart(left) if self.reuse else {}
        contents = {file: {name: left.pop(name) for name in names} for file, names in apart.items()}
        for file, tensors in {f"rank-{self._group.ranks.rank}.safetensors": left, **contents}.items():
            entry, chunks = write_tensor_file(folder / file, tensors, write=self._write_file)
            files[file] = TensorFile(entry, chunks, {name: dtype_name(each.dtype) for name, each in tensors.items()})
            if self.reuse and not job.is_last and self.reuse.lacks_a_second_copy(file, files[file]):
                write_tensor_file(folder / f"{file}{SPARE}", tensors, write=self._write_file)
        return files

    def _write_index(
        self, job: _Job, folder: Path, files: Mapping[str, TensorFile], writers: Mapping[str, str]
    ) -> Contribution:
        """Write this rank's index, if there are several ranks, and return what is left for the manifest."""
        ranks, entries = self._group.ranks, {name: file.entry for name, file in files.items()}
        chunks = {
            name: chunk.model_copy(update={"offsets": job.corners[name]})
            for file in files.values()
            for name, chunk in file.chunks.items()
        }
        written = Written(job.state, job.layouts, chunks, writers)
        if ranks.size > 1:
            content = written.index().to_bytes()
            self._write_file(folder / index_file(ranks.rank), [content])
            entries[index_file(ranks.rank)] = FileEntry.of_whole(content)
        return written.contribution(ranks.rank, entries, has_an_index=ranks.size > 1)

    def _write_file(self, path: Path, pieces: Iterable[bytes | memoryview]) -> None:
        def reported() -> Iterator[bytes | memoryview]:
            for piece in pieces:
                self._group.on_progress()
                yield piece
                del piece

        self._group.files.write(path, reported())


def _job(description: Description, state: EncodedState) -> _Job:
    layouts, held, corners = {}, {}, {}
    for name, tensor in state.tensors.items():
        placement = state.placements.get(name) or Placement.of(tensor)
        layouts[name] = Layout(
            dtype=dtype_name(tensor.dtype),
            shape=tuple(tensor.shape),
            device=placement.device,
            dim_order=None if shards.is_sharded(tensor) or tensor.is_contiguous() else tuple(tensor.dim_order()),
            sharding=placement.sharding,
        )
        local = shards.local(tensor)
        if local.numel() or not tensor.numel():  # a rank may have no row of a small tensor
            held[name], corners[name] = local, shards.corner_of(tensor)
    return _Job(description, dataclasses.replace(state, tensors=held), layouts, corners)
