"""Which checkpoint an attempt begins with, at which batch, and with which of its parts."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from harness.checkpoint.errors import CheckpointError, DamagedCheckpoint, DamagedResumePoint
from harness.checkpoint.format.file_names import MANIFEST_FILE
from harness.checkpoint.format.integrity import remember_damage
from harness.checkpoint.format.saved_state import SavedPosition, SavedState
from harness.checkpoint.restore.opening import open_checkpoint
from harness.checkpoint.restore.position import UnknownPosition, position_of
from harness.checkpoint.restore.preloading import PrefaultedBuffer
from harness.protocol.initial_checkpoint import InitialCheckpoint
from harness.protocol.spec import AttemptSpec
from harness.ranks import Ranks, first_of
from harness.training.distributed.process_groups import ProcessGroups
from harness.training.state import object_store

_log = logging.getLogger("harness")
_WEIGHTS = ("models", "loose_parameters", "inner_parameters", "weight_copies")
_ONLY_FOR_TRAINING = ("optimizers", "inner_optimizers", "backward_optimizers", "scaler", "rng")
# These mean something only at the batch where they were saved.
_TIED_TO_THE_POSITION = (
    *("sequencer", "reporter", "metrics", "data", "dataset", "reducers", "gradients"),
    *("pending_gradients", "backward_passes", "model_modes", "object_modes", "before_closing", "validated_weights"),
)


@dataclass
class ResumePoint:
    saved: SavedState
    start: InitialCheckpoint | None  # None for the trial's own checkpoint
    is_verified: bool = True  # If it was chosen without that, its tensors are verified as they are restored.
    buffer: PrefaultedBuffer | None = None  # for the optimizers' state
    _has_verified_its_share: bool = False

    @contextlib.contextmanager
    def verifying(self) -> Iterator[None]:
        """Wrap reads of the checkpoint. Damage that shows only now ends the attempt, and the next one falls back."""
        try:
            yield
        except DamagedCheckpoint as error:
            if self.is_verified:
                raise
            raise DamagedResumePoint(f"{error}.") from None

    def verify(self, saved: SavedState, on_progress: Callable[[], None]) -> None:
        """Verify what is left of this rank's share. `saved` is the checkpoint as this rank has opened and read it."""
        if not (self.is_verified or self._has_verified_its_share):
            with self.verifying():
                saved.verify(on_progress)
            self._has_verified_its_share = True

    @property
    def name(self) -> str:
        return self.saved.manifest.uuid if self.saved.manifest else self.saved.path.name

    @property
    def path(self) -> Path:
        return self.saved.path if self.start is None else Path(self.start.path)

    @property
    def trusts_pickle(self) -> bool:
        return self.start is None or self.start.trust_pickle

    @property
    def is_exact(self) -> bool:
        """Return whether the trial goes on just where the checkpoint was taken, with all that it held."""
        start, manifest = self.start, self.saved.manifest
        if start is None:
            return True
        whole = start.keeps_position and not start.weights_only
        return whole and manifest is not None and start.at_batch in (None, manifest.progress.batches)

    @property
    def is_a_warm_start(self) -> bool:
        return self.start is not None and not self.start.keeps_position

    @property
    def is_weights_only(self) -> bool:
        return self.start is not None and self.start.weights_only

    def takes(self, part: str) -> bool:
        kind = part.partition("/")[0]
        if self.is_weights_only:
            return kind in _WEIGHTS
        if self.is_a_warm_start and kind == "lr_schedulers":
            return False
        if self.start is not None and self.start.is_only_scored and not self.is_exact and kind in _ONLY_FOR_TRAINING:
            return False
        return self.is_exact or kind not in _TIED_TO_THE_POSITION

    def likely_batch(self, aggregation_frequency: int) -> int:
        """Return the best guess at the first batch, for a trial that asks before its schedulers exist."""
        for strides in (dict.fromkeys(self.saved.of_kind("lr_schedulers")), {}):
            try:
                return self.position(aggregation_frequency, strides).count
            except UnknownPosition:
                continue
        return 0

    def position(self, aggregation_frequency: int, strides: Mapping[str, int | None]) -> SavedPosition:
        if self.is_a_warm_start:
            return SavedPosition(0, "a warm start")
        if self.start is not None and self.start.at_batch is not None:
            return SavedPosition(self.start.at_batch, "--at-batch")
        return position_of(self.saved, aggregation_frequency, strides)


def find_resume_point(
    spec: AttemptSpec, process_groups: ProcessGroups, on_progress: Callable[[], None], verifies: bool = True
) -> ResumePoint | None:
    """Return the trial's newest intact checkpoint, or else the one that it is to start from. This is a collective.

    A trial that has saved never quietly starts over. Unless this `verifies`, the tensors of its own are not read yet.
    """
    ranks, faults = process_groups.runtime, []
    for path in spec.checkpoints:
        opening = functools.partial(open_checkpoint, path, files=process_groups.files, ranks=ranks)
        saved = object_store.download(spec, path, ranks, on_progress) or _opened(opening, ranks, on_progress, verifies)
        if isinstance(saved, str):
            faults.append(saved)
            remember_damage(path / MANIFEST_FILE)
            continue
        for fault in faults:
            _log.warning("Falling back to an earlier checkpoint, because %s.", fault)
        # Several ranks may each keep only some of the optimizers' state, and leave no core free for touching memory.
        return ResumePoint(saved, None, verifies, None if verifies or ranks.size > 1 else PrefaultedBuffer(saved))
    if faults:
        raise CheckpointError.for_all_damaged(faults)
    if spec.start is None:
        return None
    opening = functools.partial(open_checkpoint, Path(spec.start.path), spec.start.trust_pickle, ranks=ranks)
    found = _opened(opening, ranks, on_progress, verifies=True)
    if isinstance(found, str):
        raise CheckpointError(f"Cannot start from that checkpoint: {found}.")
    return ResumePoint(found, spec.start)


def _opened(
    opening: Callable[[], SavedState], ranks: Ranks, on_progress: Callable[[], None], verifies: bool
) -> SavedState | str:
    """Return the opened checkpoint, or the first fault that any rank finds in its share."""
    fault = None
    try:
        saved = opening()
        # Our checksums are of whole chunks, of which a rank may go on to read only a part.
        if verifies and saved.manifest is not None:
            saved.verify(on_progress)
    except DamagedCheckpoint as error:
        fault = str(error)
    return first_of(ranks, fault) or saved
