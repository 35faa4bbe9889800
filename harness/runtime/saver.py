"""Takes a live trial's checkpoints: runs the hooks, hands the state to the writer, and keeps the safety timer."""

import functools
import time
import uuid
from datetime import UTC, datetime
from pathlib import Path

import torch

import harness
from harness.attempt.events import CheckpointSaved, EventWriter
from harness.attempt.spec import AttemptSpec
from harness.checkpoint.frozen import FrozenState
from harness.checkpoint.hook_view import edit_through_hook_view
from harness.checkpoint.manifest import Description, Progress, RuntimeInfo, TrialInfo
from harness.checkpoint.state_map import BEFORE_CLOSING, StateMap
from harness.checkpoint.storage import Storage
from harness.checkpoint.writer import CheckpointWriter, EncodedState
from harness.files import sync_tree
from harness.runtime.live_trial import LiveTrial
from harness.runtime.sequencer import Checkpoint

_SHORTEST_SAFETY_SECONDS, _LONGEST_SAFETY_SECONDS = 120, 600
_TRAINING_PER_SAVE = 100  # within those bounds, safety checkpoints take 1% of the time


class Saver:
    def __init__(self, live: LiveTrial, state: StateMap, spec: AttemptSpec, events: EventWriter) -> None:
        self._live = live
        self._state = state
        self._spec = spec
        self._events = events
        self._writer = CheckpointWriter(Storage(spec.storage), spec.code_archive)
        self._folder_hooks = live.callbacks.any_overrides("on_checkpoint_end", "on_checkpoint_write_end")
        self._upload_hooks = live.callbacks.any_overrides("on_checkpoint_upload_end")
        self._before_closing: FrozenState | None = None
        self._saved_at = time.monotonic()
        self._seconds_stopped = 0.0

    def safety_checkpoint_is_due(self) -> bool:
        """Also raises the error of a background save that has failed."""
        period = self._spec.config.runtime.safety_checkpoint_seconds or min(
            max(self._seconds_stopped * _TRAINING_PER_SAVE, _SHORTEST_SAFETY_SECONDS), _LONGEST_SAFETY_SECONDS
        )
        return not self._writer.is_busy() and time.monotonic() - self._saved_at >= period

    def remember_before_closing(self) -> None:
        self._writer.release()
        with self._live.rng.preserved():
            self._before_closing = FrozenState(self._state.capture(), self._state.references)

    def save(self, workload: Checkpoint, batches: int) -> None:
        self._writer.wait()
        began = time.monotonic()
        self._live.run.open_tensorboard().flush()
        description = self._describe(batches)
        record = functools.partial(self._record, description, workload.reason)
        with self._live.rng.preserved():
            state = self._capture()
            if workload.is_last or self._folder_hooks or self._upload_hooks:
                folder = self._writer.write(description, state)
                if self._folder_hooks:
                    self._live.callbacks.checkpoint_written(str(folder))
                    sync_tree(folder)  # they may have added files
                record(folder)
                self._live.callbacks.call("on_checkpoint_upload_end", uuid=description.uuid)
            else:
                self._writer.write_in_background(description, state, then=record)
        self._saved_at = time.monotonic()
        self._seconds_stopped = self._saved_at - began

    def finish(self) -> None:
        self._writer.release()

    def _capture(self) -> EncodedState:
        callbacks = self._live.callbacks
        state = self._state.capture()
        earlier = self._before_closing.changed_parts(state) if self._before_closing else {}
        if callbacks.any_overrides("on_checkpoint_save_start"):
            state = edit_through_hook_view(state, functools.partial(callbacks.call, "on_checkpoint_save_start"))
        state |= {BEFORE_CLOSING + name: value for name, value in earlier.items()}
        return self._state.encode(state, self._live.context.distributed.rank)

    def _record(self, description: Description, reason: str, folder: Path) -> None:
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        self._events.emit(CheckpointSaved(description.uuid, description.progress.batches, size, reason))

    def _describe(self, batches: int) -> Description:
        spec, backend = self._spec, self._live.run.backend
        return Description(
            uuid=str(uuid.uuid4()),
            created_at=datetime.now(UTC).isoformat(timespec="seconds"),
            progress=Progress(batches=batches, epochs=self._live.run.epoch_of(batches)),
            hyperparameters=spec.hparams,
            trial=TrialInfo(
                experiment_id=spec.experiment_id,
                trial_id=spec.trial_id,
                attempt=spec.attempt,
                seed=spec.seed,
                code_folder=str(spec.code),
                config=spec.config.model_dump(exclude={"environment", "checkpoint_storage"}),
            ),
            runtime=RuntimeInfo(
                backend=backend.name,
                ranks=backend.distributed.size,
                device=backend.device.type,
                threads=torch.get_num_threads(),
                torch=str(torch.__version__),
                harness=harness.__version__,
            ),
        )
