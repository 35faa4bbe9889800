"""Saves checkpoints, one at a time, while training goes on."""

import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
import xxhash

from harness.checkpoint.encoding import Json, dtype_name
from harness.checkpoint.manifest import CODE_FILE, MANIFEST_FILE, Description, FileEntry, Manifest, TensorEntry
from harness.checkpoint.staging import Staging
from harness.checkpoint.storage import Storage
from harness.checkpoint.tensor_file import write_tensor_file
from harness.files import write_durably

_log = logging.getLogger("harness")


@dataclass(frozen=True)
class EncodedState:
    shared: dict[str, Json]
    own: dict[str, Json]  # this rank's
    tensors: dict[str, torch.Tensor]  # still the live ones
    pickled: list[str]


class CheckpointWriter:
    def __init__(self, storage: Storage, code_archive: Path) -> None:
        self._storage = storage
        self._code_archive = code_archive
        self._staging = Staging()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint-writer")
        self._in_flight: Future[None] | None = None
        self._said_no_memory = False

    def write(self, description: Description, state: EncodedState) -> Path:
        """Save straight from the live tensors, and return the committed folder."""
        self.wait()
        return self._write(description, state, state.tensors, _layouts(state.tensors))

    def write_in_background(self, description: Description, state: EncodedState, then: Callable[[Path], None]) -> None:
        """Return once the tensors are copied. `then` gets the committed folder, on another thread."""
        self.wait()
        copies = self._staging.copy(state.tensors)
        if copies is None:
            if not self._said_no_memory:
                _log.warning("There is no memory for a copy of the state, so training waits for each save.")
                self._said_no_memory = True
            then(self.write(description, state))
            return
        layouts = _layouts(state.tensors)
        without_live_tensors = EncodedState(state.shared, state.own, {}, state.pickled)
        self._in_flight = self._thread.submit(
            lambda: then(self._write(description, without_live_tensors, copies, layouts))
        )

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

    def _write(
        self,
        description: Description,
        state: EncodedState,
        tensors: Mapping[str, torch.Tensor],
        layouts: dict[str, TensorEntry],
    ) -> Path:
        tensor_file = "rank-0.safetensors"
        code = self._code_archive.read_bytes()
        with self._storage.creating(description.uuid) as folder:
            file_entry, chunks = write_tensor_file(folder / tensor_file, tensors)
            write_durably(folder / CODE_FILE, [code])
            code_entry = FileEntry(size=len(code), head_size=len(code), head_xxh3=xxhash.xxh3_64_hexdigest(code))
            manifest = Manifest(
                **dict(description),
                state=state.shared,
                rank_state=[state.own],
                pickled=state.pickled,
                tensors={name: entry.model_copy(update={"chunks": [chunks[name]]}) for name, entry in layouts.items()},
                files={tensor_file: file_entry, CODE_FILE: code_entry},
            )
            write_durably(folder / MANIFEST_FILE, [manifest.to_bytes()])
        return self._storage.path_of(description.uuid)


def _layouts(tensors: Mapping[str, torch.Tensor]) -> dict[str, TensorEntry]:
    """Each live tensor's entry, with its chunks still to come."""
    return {
        name: TensorEntry.model_construct(
            dtype=dtype_name(tensor.dtype),
            shape=list(tensor.shape),
            device=tensor.device.type,
            dim_order=None if tensor.is_contiguous() else list(tensor.dim_order()),
            chunks=[],
        )
        for name, tensor in tensors.items()
    }
