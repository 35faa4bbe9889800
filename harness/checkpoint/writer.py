"""Saves checkpoints, one at a time, while training goes on. Every rank has a writer, and they act together."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import xxhash

from harness.checkpoint import shards
from harness.checkpoint.assembly import Contribution, assemble
from harness.checkpoint.encoding import dtype_name
from harness.checkpoint.file_access import DIRECT, FileAccess
from harness.checkpoint.manifest import CODE_FILE, MANIFEST_FILE, Description, FileEntry, TensorEntry
from harness.checkpoint.sharing import EncodedState, Whereabouts, twins
from harness.checkpoint.staging import Staging
from harness.checkpoint.storage import Storage
from harness.checkpoint.tensor_file import write_tensor_file
from harness.files import write_durably
from harness.ranks import Ranks

_log = logging.getLogger("harness")


@dataclass(frozen=True)
class Crew:
    """The ranks that save together."""

    ranks: Ranks = dataclasses.field(default_factory=Ranks)  # a group that nothing else uses during a save
    committer: int = 0
    files: FileAccess = DIRECT
    on_progress: Callable[[], None] = lambda: None


@dataclass(frozen=True)
class _Job:
    description: Description
    state: EncodedState  # with the tensors that this rank holds in memory: its shards, or copies of them
    layouts: dict[str, TensorEntry]
    corners: dict[str, list[int]]


class CheckpointWriter:
    def __init__(self, storage: Storage, code_archive: Path, crew: Crew | None = None) -> None:
        self._storage = storage
        self._code_archive = code_archive
        self._crew = crew or Crew()
        self._staging = Staging(self._crew.ranks.local_size)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint-writer")
        self._in_flight: Future[object] | None = None
        self._said_no_memory = False

    def write(self, description: Description, state: EncodedState) -> Path:
        """Save this rank's share straight from the live tensors, and return the committed folder."""
        self.wait()
        return self._write(_job(description, state))

    def write_in_background(
        self, description: Description, state: EncodedState, then: Callable[[Path], object]
    ) -> None:
        """Return once the tensors are copied. `then` gets the committed folder, on another thread."""
        self.wait()
        job = _job(description, state)
        copies = self._staging.copy(job.state.tensors)
        if copies is None:
            if not self._said_no_memory:
                _log.warning("There is no memory for a copy of the state, so training waits for each save.")
                self._said_no_memory = True
            then(self._write(job))
            return
        job = dataclasses.replace(job, state=dataclasses.replace(state, tensors=copies))
        self._in_flight = self._thread.submit(lambda: then(self._write(job)))

    def is_busy(self) -> bool:
        """Whether a save is in flight. Raises the error of one that has failed."""
        if self._in_flight is not None and self._in_flight.done():
            self.wait()
        return self._in_flight is not None

    def wait(self) -> None:
        in_flight, self._in_flight = self._in_flight, None
        if in_flight is not None:
            in_flight.result()

    def release(self) -> None:
        """Finish the save in flight, and free the memory that saves copy into."""
        self.wait()
        self._staging.release()

    def _write(self, job: _Job) -> Path:
        ranks, uuid = self._crew.ranks, job.description.uuid
        commits = ranks.rank == self._crew.committer
        with self._storage.creating(uuid) if commits else contextlib.nullcontext():
            folder = self._storage.partial_path_of(uuid)
            written_elsewhere = twins(job.state.tensors, ranks)  # also waits until the folder is there
            with self._storage.explaining():
                contribution = self._write_own_file(job, folder, written_elsewhere)
                self._crew.files.finish_writing()
            contributions = ranks.gather(contribution, to=self._crew.committer)
            if contributions is not None:
                code = self._code_archive.read_bytes()
                write_durably(folder / CODE_FILE, [code])
                entry = FileEntry(size=len(code), head_size=len(code), head_xxh3=xxhash.xxh3_64_hexdigest(code))
                manifest = assemble(job.description, contributions, {CODE_FILE: entry})
                write_durably(folder / MANIFEST_FILE, [manifest.to_bytes()])
        ranks.allgather(None)  # it counts on no rank before it is committed
        return self._storage.path_of(uuid)

    def _write_own_file(self, job: _Job, folder: Path, written_elsewhere: Mapping[str, str]) -> Contribution:
        state, rank = job.state, self._crew.ranks.rank
        file = f"rank-{rank}.safetensors"
        tensors = {name: tensor for name, tensor in state.tensors.items() if name not in written_elsewhere}
        entry, chunks = write_tensor_file(folder / file, tensors, write=self._write_file)
        return Contribution(
            shared={} if rank else state.shared,
            own=state.own,
            scattered=state.scattered,
            pickled=state.pickled,
            layouts=job.layouts,
            chunks={name: chunk.model_copy(update={"offsets": job.corners[name]}) for name, chunk in chunks.items()},
            twins=dict(written_elsewhere),
            files={file: entry},
        )

    def _write_file(self, path: Path, pieces: Iterable[bytes | memoryview]) -> None:
        def reported() -> Iterator[bytes | memoryview]:
            for piece in pieces:
                self._crew.on_progress()
                yield piece
                del piece

        self._crew.files.write(path, reported())


def _job(description: Description, state: EncodedState) -> _Job:
    layouts, held, corners = {}, {}, {}
    for name, tensor in state.tensors.items():
        whereabouts = state.whereabouts.get(name) or Whereabouts.of(tensor)
        layouts[name] = TensorEntry.model_construct(
            dtype=dtype_name(tensor.dtype),
            shape=list(tensor.shape),
            device=whereabouts.device,
            dim_order=None if shards.is_sharded(tensor) or tensor.is_contiguous() else list(tensor.dim_order()),
            sharding=whereabouts.sharding,
            chunks=[],
        )
        local, corner = shards.local_part(tensor)
        if local.numel() or not tensor.numel():  # a rank may have no row of a small tensor
            held[name], corners[name] = local, corner
    return _Job(description, dataclasses.replace(state, tensors=held), layouts, corners)
