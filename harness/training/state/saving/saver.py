"""Saves the state map of any training loop: captures it, has it written, announces it, and keeps the safety timer."""

import dataclasses
import functools
import logging
import operator
import uuid
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

import harness
from harness.checkpoint.errors import StorageOutage
from harness.checkpoint.format.manifest import Description, PretrainedModel, Progress, RuntimeInfo, TrialInfo
from harness.checkpoint.huggingface.describing import Describer
from harness.checkpoint.state.hook_view import EXTRAS, edit_through_hook_view
from harness.checkpoint.state.models import ModelModes
from harness.checkpoint.state.state_map import BEFORE_CLOSING, StateMap
from harness.checkpoint.stores.local import Storage
from harness.checkpoint.write.state_snapshot import StateSnapshot
from harness.checkpoint.write.write_plan import EncodedState, own_share
from harness.checkpoint.write.writer import CheckpointWriter, SaveGroup
from harness.protocol.events import CheckpointSaved, UploadBegun
from harness.ranks import combined
from harness.system.files import sync_tree
from harness.system.memory import has_room_for
from harness.text import abbreviate
from harness.training.backends.single import SingleProcess
from harness.training.reporting.attempt import Attempt
from harness.training.state import object_store
from harness.training.state.restoring.resume_point import ResumePoint
from harness.training.state.rng import GlobalRng
from harness.training.state.saving import state_size
from harness.training.state.saving.safety_timer import SafetyTimer, has_a_backlog
from harness.training.state.saving.storage_wait import patience_for, show_outage, write_patiently
from trial_api._runtime import has_step_hooks

_log = logging.getLogger("harness")
_PRIVATE_SECTIONS = ("environment", "checkpoint_storage", "notify")
_SECONDS_TO_PREPARE = 30
_HEADROOM_BEFORE_A_STEP = 10  # Room for this many states is needed, as gradients, activations and moments are to come.
_TORN = (
    "The trial writes to its weights before the optimizer step, so the checkpoint at batch %d is dropped. "
    "Another follows now, and from now on the GPU waits for each copy."
)


@dataclasses.dataclass(frozen=True)
class SaveHooks:
    """A loop's own part in each save. With `written` or `stored`, training waits for every save."""

    before: Callable[[], object] = lambda: None
    edit: Callable[[dict[str, Any]], object] | None = None  # may change the state, which it gets in Determined's shape
    written: Callable[[str], object] | None = None  # may add files to the folder, on the rank that commits it
    stored: Callable[[str], object] | None = None  # gets the uuid once the checkpoint counts


class Saver:
    """Saves checkpoints. Every rank must construct its saver, and call each `save`, together with the others."""

    def __init__(
        self,
        state: StateMap,
        attempt: Attempt,
        backend: SingleProcess,
        hooks: SaveHooks | None = None,
        trial_class: str | None = None,
        new_uuid: Callable[[], object] = uuid.uuid4,
    ) -> None:
        self._new_uuid = new_uuid
        self._state = state
        self._attempt = attempt
        self._backend = backend
        self._hooks = hooks = hooks or SaveHooks()
        self._trial_class = trial_class
        self._spec = spec = attempt.spec
        saving_rank, groups = spec.config.checkpoint_storage.save_on_rank, backend.process_groups
        self._ranks = groups.runtime
        self._rng = GlobalRng(backend.device)
        self._writing_ranks = range(self._ranks.size) if saving_rank is None else [saving_rank]
        self._commits = self._ranks.rank == self._writing_ranks[0]
        group = SaveGroup(groups.writers, self._writing_ranks[0], groups.files, attempt.saving_heartbeat.beat)
        self._writer = CheckpointWriter(
            Storage(spec.storage), spec.code_archive, group, backend.device, reuses=spec.upload_to is None
        )
        self._prepared: set[bool] = set()  # It holds each value of `has_stepped` for which memory is dealt with.
        self._sizes: dict[bool, int] = {}  # this rank's share of a checkpoint, by `has_stepped`
        self._hooked = [each for each in state_size.optimizers(state) if has_step_hooks(each)]
        if (gpu := self._writer.gpu) is not None:
            for optimizer in self._hooked:
                optimizer.register_step_pre_hook(gpu.hold_back_training)
        self._any_rank_edits = combined(self._ranks, hooks.edit is not None, any)
        self._waits = bool(hooks.written or hooks.stored)
        self._warned_of_differences = self._was_dropped = self._met_an_outage = False
        self._before_closing: StateSnapshot | None = None
        self._timer = SafetyTimer(spec, calls_hooks=self._any_rank_edits or combined(self._ranks, self._waits, any))
        self._describer = Describer()

    def begin(self, restored: ResumePoint | None) -> None:
        """Note the state that training begins with, so that saves can link the tensors that stay unchanged."""
        if (reuse := self._writer.reuse) is not None:
            reuse.note_start(state_size.weights(self._state, self._ranks.rank))
            if restored is not None and restored.start is None and restored.saved.manifest is not None:
                reuse.inherit(restored.saved.path, restored.saved.manifest, self._spec.checkpoints[:2])

    def _seconds_until_due(self) -> float:
        return self._timer.seconds_until_due(self._writer.seconds_writing)

    def safety_checkpoint_is_due(self) -> bool:
        """Return whether it is time to save. Raise the error of a background save that has failed."""
        return not self._writer.is_busy() and self._seconds_until_due() <= 0

    def prepare(self, has_stepped: bool, will_save_before_end: bool) -> None:
        """Reserve memory if a save is coming: before the first step, and again once the optimizers have state."""
        if has_stepped in self._prepared or self._waits:
            return
        if has_stepped not in self._sizes:
            self._sizes[has_stepped] = state_size.bytes_to_save(self._state, self._ranks)
            self._timer.size = self._sizes[has_stepped] * self._ranks.size
        if will_save_before_end or self._seconds_until_due() < _SECONDS_TO_PREPARE:
            self._prepared.add(has_stepped)
            size = self._sizes[has_stepped]
            if has_stepped or has_room_for(size * self._ranks.local_size * _HEADROOM_BEFORE_A_STEP):
                self._writer.prepare(size)

    def remember_before_closing(self) -> None:
        self._writer.release()
        with self._rng.preserved():
            self._before_closing = StateSnapshot(self._state.capture(), self._state.references, self._ranks)

    def snapshot_before_validation(self) -> StateSnapshot:
        if self._before_closing is not None:
            return self._before_closing
        with self._rng.preserved():
            return StateSnapshot(
                self._state.capture(), self._state.references, self._ranks, is_light=not self._backend.is_lazy
            )

    def save_as_it_was(self, snapshot: StateSnapshot, progress: Progress) -> None:
        """Save the state as it was before a validation that has failed halfway, unless some of that state is lost."""
        with self._rng.preserved():
            earlier, lost = snapshot.changed_parts(self._state.capture())
        if not lost:
            self._before_closing = None
            self.save(progress, "failure", is_last=True, in_place_of_the_live=earlier)

    def hasten(self) -> None:
        """Make a safety checkpoint due at once."""
        self._timer.hasten()

    def save(
        self,
        progress: Progress,
        reason: str,
        is_last: bool = False,
        in_place_of_the_live: dict[str, Any] | None = None,
        next_data: Callable[[], str | None] = lambda: None,
    ) -> None:
        """Take a checkpoint. It is written in the background, unless it is the attempt's last or a hook needs it.

        `next_data` is asked for the fingerprint of the next batch once the state is written.
        """
        self._writer.wait()
        self._attempt.saving_heartbeat.beat()
        self._prepared |= {False, True}  # this save allocates the buffer, so nothing is left to prepare
        with self._timer.saving():
            self._save(progress, reason, is_last, in_place_of_the_live or {}, next_data)

    def _save(
        self,
        progress: Progress,
        reason: str,
        is_last: bool,
        replacements: dict[str, Any],
        next_data: Callable[[], str | None],
    ) -> None:
        hooks = self._hooks
        is_needed = is_last or reason == "validation"  # No later checkpoint could take its place.
        hooks.before()
        description = self._ranks.broadcast(self._describe(progress, self._describe_pretrained(is_last)))
        announce = functools.partial(self._announce, description, reason, is_needed)
        retrying = functools.partial(self._write_patiently, is_needed)
        if self._commits:
            self._attempt.folder.note_begun_save(description.uuid)
        if self._spec.upload_to is not None:
            self._attempt.emit(UploadBegun(description.uuid))
        with self._rng.preserved():
            state = dataclasses.replace(self._capture(replacements), next_data=next_data)
            if is_last or self._waits:
                folder = retrying(lambda: self._writer.write(description, state, is_last))
                if folder and hooks.written and self._commits:
                    hooks.written(str(folder))
                    sync_tree(folder)  # the hook may have added files
                if announce(folder) and hooks.stored:
                    hooks.stored(description.uuid)
            else:
                stepped = state_size.optimizer_tensors(self._hooked) if self._writer.gpu else []
                addresses = {each.data_ptr() for each in stepped}
                self._writer.write_in_background(description, state, announce, addresses, retrying)

    def lost_the_last_save(self) -> bool:
        """Wait for the save in flight, and return whether it was dropped."""
        self._writer.wait()
        return self._was_dropped

    def finish(self) -> None:
        self._writer.release()

    def _write_patiently(self, is_needed: bool, write: Callable[[], Path]) -> Path | None:
        seconds, writers = patience_for(self._spec, is_needed), self._backend.process_groups.writers
        try:
            return write_patiently(write, seconds, writers, self._attempt.saving_heartbeat.beat)
        except StorageOutage:
            if is_needed:
                raise
        _log.warning("The storage is still out. This checkpoint is dropped, and training goes on.")
        self._met_an_outage = True
        show_outage(None)  # The scheduler probes the disk itself from now on, and sees sooner that it is back.
        return None

    def _capture(self, replacements: dict[str, Any]) -> EncodedState:
        state = self._state.capture() | replacements
        earlier = self._before_closing.changed_parts(state)[0] if self._before_closing else {}
        if self._hooks.edit:
            state = edit_through_hook_view(state, self._hooks.edit)
        state |= {BEFORE_CLOSING + name: value for name, value in earlier.items()}
        encoded = self._backend.for_saving(self._state.encode(state, self._ranks.rank))
        # Compare the ranks thoroughly if a hook edits, since a sample could miss a small edit on one rank.
        share, differing = own_share(encoded, self._ranks, self._writing_ranks, thorough=self._any_rank_edits)
        self._warn_of_differences(differing, state)
        return dataclasses.replace(encoded, tensors=share)

    def _warn_of_differences(self, names: list[str], state: dict[str, Any]) -> None:
        # Buffers may differ, since each rank's are saved. So may what a hook adds.
        buffers = {f"models/{n.partition('/')[2]}/{key}" for n in state if n.startswith("buffers/") for key in state[n]}
        names = [name for name in names if name not in buffers and not name.startswith((EXTRAS, BEFORE_CLOSING))]
        if names and not self._warned_of_differences:
            self._warned_of_differences = True
            _log.warning(
                "The ranks differ in %s. Rank 0's is saved, so a resume will not be exact. "
                "Change weights, optimizers and schedulers in the same way on every rank.",
                abbreviate(names, most=4),
            )

    def _announce(self, description: Description, reason: str, is_needed: bool, folder: Path | None) -> bool:
        """Upload the folder if need be, and tell the scheduler. Return, on every rank, whether it counts."""
        heartbeat = self._attempt.saving_heartbeat
        if folder is None:
            if not self._met_an_outage:
                _log.warning(_TORN, description.progress.batches)
                self.hasten()
            self._was_dropped, self._met_an_outage = True, False
            heartbeat.stop()
            return False
        size, is_stored = 0, True
        if self._commits:
            size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
            if self._spec.upload_to is not None:
                is_stored = object_store.upload(self._spec, folder, is_needed, heartbeat.beat)
        own = size, is_stored, self._commits and has_a_backlog(self._spec.storage)
        of_the_committer = operator.itemgetter(self._writing_ranks[0])
        size, is_stored, is_behind = combined(self._backend.process_groups.writers, own, of_the_committer)
        self._timer.size, self._timer.has_a_backlog = size, is_behind
        if is_stored:
            self._attempt.emit(CheckpointSaved(description.uuid, description.progress.batches, size, reason))
        self._was_dropped = not is_stored
        heartbeat.stop()
        return bool(is_stored)

    @functools.cached_property
    def _public_config(self) -> dict[str, Any]:
        return {key: value for key, value in self._spec.config.as_shown().items() if key not in _PRIVATE_SECTIONS}

    def _describe_pretrained(self, is_last: bool) -> list[PretrainedModel]:
        """Find the models by their modes, which are saved even where a library's own files have the weights."""
        modes = self._state.of_kind("model_modes").items() if self._ranks.rank == 0 else ()
        models = {name.replace("model_modes", "models"): p.model for name, p in modes if isinstance(p, ModelModes)}
        with self._rng.preserved():
            return self._describer.describe(models, state_size.optimizers(self._state), is_last)

    def _describe(self, progress: Progress, pretrained: list[PretrainedModel]) -> Description:
        spec = self._spec
        return Description(
            uuid=str(self._new_uuid()),
            created_at=datetime.now(UTC).isoformat(timespec="seconds"),
            progress=progress,
            hyperparameters=spec.config.secrets.hidden_in(spec.hparams),
            trial=TrialInfo(
                experiment_id=spec.experiment_id,
                trial_id=spec.trial_id,
                attempt=spec.attempt,
                seed=spec.seed,
                code_folder=str(spec.code),
                config=self._public_config,
                trial_class=self._trial_class,
                git=spec.git,
            ),
            runtime=RuntimeInfo(
                backend=self._backend.name,
                ranks=self._ranks.size,
                device=self._backend.device.type,
                threads=torch.get_num_threads(),
                torch=str(torch.__version__),
                harness=harness.__version__,
                conditions=self._backend.device_conditions,
            ),
            pretrained=pretrained,
        )
