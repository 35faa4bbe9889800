"""Takes a live trial's checkpoints: runs the hooks, hands the state to the writer, and keeps the safety timer."""

import contextlib
import dataclasses
import functools
import logging
import math
import time
import uuid
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

import harness
from harness.checkpoint.format.manifest import Description, Progress, RuntimeInfo, TrialInfo
from harness.checkpoint.format.saved_state import SavedState
from harness.checkpoint.state.hook_view import EXTRAS, edit_through_hook_view
from harness.checkpoint.state.models import some
from harness.checkpoint.state.state_map import BEFORE_CLOSING, StateMap
from harness.checkpoint.stores.local import Storage
from harness.checkpoint.write.memory import has_room_for
from harness.checkpoint.write.pre_close_snapshot import FrozenState
from harness.checkpoint.write.write_plan import EncodedState, own_share
from harness.checkpoint.write.writer import CheckpointWriter, SaveGroup
from harness.files import sync_tree
from harness.protocol.events import CheckpointSaved, UploadBegun
from harness.training.live_trial import LiveTrial, name_of_class
from harness.training.reporting.attempt import Attempt
from harness.training.sequencer import Checkpoint
from harness.training.state import object_store, state_size

_log = logging.getLogger("harness")
_SHORTEST_SAFETY_SECONDS = 120
_TRAINING_PER_SAVE = 100  # so that safety checkpoints take under 1% of the time
_SLOWDOWN_WHILE_WRITING = 0.1
_SECONDS_TO_GET_READY = 30
_ROOM_BEFORE_A_STEP = 10  # times the state: gradients, activations and moments are yet to come


class Saver:
    def __init__(self, live: LiveTrial, state: StateMap, attempt: Attempt) -> None:
        self._live = live
        self._state = state
        self._attempt = attempt
        self._spec = spec = attempt.spec
        saving_rank, process_groups = spec.config.checkpoint_storage.save_on_rank, live.backend.process_groups
        self._writing_ranks = range(live.ranks.size) if saving_rank is None else [saving_rank]
        self._commits = live.ranks.rank == self._writing_ranks[0]
        crew = SaveGroup(
            process_groups.writers, self._writing_ranks[0], process_groups.files, attempt.saving_pulse.beat
        )
        self._writer = CheckpointWriter(
            Storage(spec.storage), spec.code_archive, crew, live.backend.device, spec.upload_to is None
        )
        self._readied: set[bool] = set()
        self._hooked = [each for each in live.run.optimizers if hasattr(each, "_optimizer_step_pre_hooks")]
        if (gpu := self._writer.gpu) is not None:
            for optimizer in self._hooked:
                optimizer.register_step_pre_hook(gpu.hold_back_training)
        self._folder_hooks = live.callbacks.any_overrides("on_checkpoint_end", "on_checkpoint_write_end")
        self._edits = any(live.ranks.allgather(live.callbacks.any_overrides("on_checkpoint_save_start")))
        self._waits = self._folder_hooks or live.callbacks.any_overrides("on_checkpoint_upload_end")
        self._said_ranks_differ = self._was_dropped = False
        self._before_closing: FrozenState | None = None
        self._trial_class = spec.config.entry.trial_class or name_of_class(type(live.trial), spec.code)
        self._saved_at = time.monotonic()
        self._seconds_stopped = 0.0

    def begin(self, resumed: SavedState | None) -> None:
        """Once the state is restored."""
        if (reuse := self._writer.reuse) is not None:
            reuse.note_start(state_size.weights(self._live.run))
            if resumed is not None and resumed.manifest is not None:
                reuse.inherit(resumed.path, resumed.manifest, self._spec.checkpoints[:2])

    def _seconds_until_due(self) -> float:
        cost = self._seconds_stopped + _SLOWDOWN_WHILE_WRITING * self._writer.seconds_writing
        automatic = max(cost * _TRAINING_PER_SAVE, _SHORTEST_SAFETY_SECONDS)
        return (
            self._saved_at
            + self._seconds_stopped
            + (self._spec.config.runtime.safety_checkpoint_seconds or automatic)
            - time.monotonic()
        )

    def safety_checkpoint_is_due(self) -> bool:
        """Also raises the error of a background save that has failed."""
        return not self._writer.is_busy() and self._seconds_until_due() <= 0

    def get_ready(self, has_stepped: bool, has_a_period: bool) -> None:
        """Before the first step and again after it, when the optimizers have their state. A short trial needs none."""
        is_soon = has_a_period or self._seconds_until_due() < _SECONDS_TO_GET_READY
        if has_stepped not in self._readied and is_soon and not self._waits:
            self._readied.add(has_stepped)
            size = state_size.bytes_to_save(self._live.run)
            if has_stepped or has_room_for(size * self._live.ranks.local_size * _ROOM_BEFORE_A_STEP):
                self._writer.prepare(size)

    def remember_before_closing(self) -> None:
        self._writer.release()
        with self._live.rng.preserved():
            self._before_closing = FrozenState(self._state.capture(), self._state.references, self._live.ranks)

    def save(self, workload: Checkpoint, batches: int) -> None:
        """A collective."""
        self._writer.wait()
        self._attempt.saving_pulse.beat()
        self._readied |= {False, True}
        self._saved_at = began = time.monotonic()
        if (tensorboard := self._live.run.tensorboard_writer) is not None:
            tensorboard.flush()
        description = self._live.ranks.broadcast(self._describe(batches))
        record = functools.partial(self._record, description, workload)
        if self._commits:
            # The list only serves to clear up after a kill, so a save goes on without it.
            with contextlib.suppress(OSError), self._attempt.folder.begun_saves.open("a") as begun:
                print(description.uuid, file=begun)
        if self._spec.upload_to is not None:
            self._attempt.emit(UploadBegun(description.uuid))
        with self._live.rng.preserved():
            state = self._capture()
            if workload.is_last or self._waits:
                folder = self._writer.write(description, state, workload.is_last)
                if self._folder_hooks and self._commits:
                    self._live.callbacks.checkpoint_written(str(folder))
                    sync_tree(folder)  # they may have added files
                if record(folder):
                    self._live.callbacks.call("on_checkpoint_upload_end", uuid=description.uuid)
            else:
                stepped = state_size.stepped(self._hooked) if self._writer.gpu else []
                self._writer.write_in_background(description, state, record, {each.data_ptr() for each in stepped})
        self._seconds_stopped = time.monotonic() - began

    def lost_the_last_save(self) -> bool:
        """Waits for it."""
        self._writer.wait()
        return self._was_dropped

    def finish(self) -> None:
        self._writer.release()

    def _capture(self) -> EncodedState:
        callbacks = self._live.callbacks
        state = self._state.capture()
        earlier = self._before_closing.changed_parts(state) if self._before_closing else {}
        if callbacks.any_overrides("on_checkpoint_save_start"):
            state = edit_through_hook_view(state, functools.partial(callbacks.call, "on_checkpoint_save_start"))
        state |= {BEFORE_CLOSING + name: value for name, value in earlier.items()}
        encoded = self._live.backend.for_saving(self._state.encode(state, self._live.ranks.rank))
        # A hook may edit on one rank alone, and too little for a sample to show.
        share, differing = own_share(encoded, self._live.ranks, self._writing_ranks, thorough=self._edits)
        self._warn_of_differences(differing, state)
        return dataclasses.replace(encoded, tensors=share)

    def _warn_of_differences(self, names: list[str], state: dict[str, Any]) -> None:
        """Buffers may differ, and each rank's are saved. So may what a hook adds."""
        buffers = {f"models/{n.partition('/')[2]}/{key}" for n in state if n.startswith("buffers/") for key in state[n]}
        names = [name for name in names if name not in buffers and not name.startswith((EXTRAS, BEFORE_CLOSING))]
        if names and not self._said_ranks_differ:
            self._said_ranks_differ = True
            _log.warning(
                "The ranks differ in %s. Rank 0's is saved, so a resume will not be exact. "
                "Change weights, optimizers and schedulers in the same way on every rank.",
                some(names),
            )

    def _record(self, description: Description, workload: Checkpoint, folder: Path | None) -> bool:
        """A collective. Returns whether the checkpoint counts."""
        if folder is None:
            _log.warning(
                "The trial writes to its weights before the optimizer step, so the checkpoint at batch %d is dropped. "
                "Another follows now, and from now on the GPU waits for each copy.",
                description.progress.batches,
            )
            self._was_dropped, self._saved_at = True, -math.inf
            self._attempt.saving_pulse.stop()
            return False
        size, is_stored, heartbeat = 0, True, self._attempt.saving_pulse
        if self._commits:
            size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
            if self._spec.upload_to is not None:
                is_stored = object_store.upload(self._spec, folder, workload.is_last, heartbeat.beat)
        size, is_stored = self._live.backend.process_groups.writers.allgather((size, is_stored))[self._writing_ranks[0]]
        if is_stored:
            self._attempt.emit(CheckpointSaved(description.uuid, description.progress.batches, size, workload.reason))
        self._was_dropped = not is_stored
        heartbeat.stop()
        return is_stored

    def _describe(self, batches: int) -> Description:
        spec, backend, shown = self._spec, self._live.run.backend, self._spec.config.as_shown()
        return Description(
            uuid=str(uuid.uuid4()),
            created_at=datetime.now(UTC).isoformat(timespec="seconds"),
            progress=Progress(batches=batches, epochs=self._live.run.epoch_of(batches)),
            hyperparameters=spec.config.secrets.hidden_in(spec.hparams),
            trial=TrialInfo(
                experiment_id=spec.experiment_id,
                trial_id=spec.trial_id,
                attempt=spec.attempt,
                seed=spec.seed,
                code_folder=str(spec.code),
                config={key: value for key, value in shown.items() if key not in ("environment", "checkpoint_storage")},
                trial_class=self._trial_class,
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
