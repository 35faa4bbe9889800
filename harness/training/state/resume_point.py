"""Which checkpoint an attempt begins with, at which batch, and with which of its parts."""

import contextlib
import functools
import json
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from harness.checkpoint.errors import CheckpointError, DamagedCheckpoint
from harness.checkpoint.format.lazy_tensor import Piece
from harness.checkpoint.format.manifest import CODE_FILE
from harness.checkpoint.format.saved_state import Position, SavedState
from harness.checkpoint.format.script_folder import checksum_of
from harness.checkpoint.restore.opening import open_checkpoint
from harness.checkpoint.restore.position import UnknownPosition, position_of
from harness.checkpoint.restore.preloading import PrefaultedBuffer
from harness.checkpoint.write.pages import for_each
from harness.protocol.initial_checkpoint import InitialCheckpoint
from harness.protocol.spec import AttemptSpec
from harness.training.distributed.process_groups import ProcessGroups
from harness.training.state import object_store
from trial_api import LRScheduler
from trial_api._run import Run

_log = logging.getLogger("harness")
_READ_BY_TRIALS = ("data", "optimizations")
_WEIGHTS = ("models", "loose_parameters")
# These mean something only at the batch where they were saved.
_TIED_TO_THE_POSITION = (
    *("sequencer", "reporter", "metrics", "data", "dataset", "reducers", "gradients"),
    *("pending_gradients", "backward_passes", "model_modes", "object_modes", "before_closing"),
)


@dataclass(frozen=True)
class ResumePoint:
    """The checkpoint that an attempt begins with."""

    saved: SavedState
    start: InitialCheckpoint | None  # None for the trial's own
    room: PrefaultedBuffer | None = None  # where its tensors are to be checked as they are restored

    @property
    def is_verified(self) -> bool:
        return self.room is None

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
        """Whether the trial goes on just where the checkpoint was taken, with all that it held."""
        start, manifest = self.start, self.saved.manifest
        if start is None:
            return True
        whole = start.keeps_position and not start.weights_only
        return whole and manifest is not None and start.at_batch in (None, manifest.progress.batches)

    @property
    def is_a_warm_start(self) -> bool:
        return self.start is not None and not self.start.keeps_position

    def takes(self, part: str) -> bool:
        kind = part.partition("/")[0]
        if self.start is not None and self.start.weights_only:
            return kind in _WEIGHTS
        if self.is_a_warm_start and kind == "lr_schedulers":
            return False
        return self.is_exact or kind not in _TIED_TO_THE_POSITION

    def position(self, run: Run) -> Position:
        """Asked once the trial is built, since its schedulers tell what their counts mean."""
        strides = {f"lr_schedulers/{i}": _stride(each, run) for i, each in enumerate(run.lr_schedulers)}
        return self._position(run.aggregation_frequency, strides)

    def likely_batch(self, aggregation_frequency: int) -> int:
        """For a trial that asks while it is being built."""
        for strides in (dict.fromkeys(self.saved.of_kind("lr_schedulers")), {}):
            try:
                return self._position(aggregation_frequency, strides).count
            except UnknownPosition:
                continue
        return 0

    def _position(self, aggregation_frequency: int, strides: Mapping[str, int | None]) -> Position:
        if self.is_a_warm_start:
            return Position(0, "a warm start")
        if self.start is not None and self.start.at_batch is not None:
            return Position(self.start.at_batch, "--at-batch")
        return position_of(self.saved, aggregation_frequency, strides)


def _stride(scheduler: LRScheduler, run: Run) -> int | None:
    modes = LRScheduler.StepMode
    per_step = {modes.STEP_EVERY_BATCH: 1, modes.STEP_EVERY_OPTIMIZER_STEP: run.aggregation_frequency}
    return per_step.get(scheduler._step_mode, 0) * scheduler._frequency or None


def choose_origin(
    spec: AttemptSpec, process_groups: ProcessGroups, on_progress: Callable[[], None], verifies: bool = True
) -> ResumePoint | None:
    """A collective. A trial that has saved resumes from its newest intact checkpoint, and never quietly starts over."""
    if not verifies and spec.checkpoints and not spec.downloads:
        with contextlib.suppress(DamagedCheckpoint):
            return ResumePoint(newest := open_checkpoint(spec.checkpoints[0]), None, PrefaultedBuffer(newest))
    faults = []
    for path in spec.checkpoints:
        opening = functools.partial(open_checkpoint, path, files=process_groups.files)
        saved = object_store.download(spec, path, process_groups.runtime, on_progress) or _verified(
            opening, process_groups, on_progress
        )
        if isinstance(saved, str):
            faults.append(saved)
            continue
        for fault in faults:
            _log.warning("Falling back to an earlier checkpoint, because %s.", fault)
        return ResumePoint(saved, None)
    if faults:
        raise CheckpointError.for_all_damaged(faults)
    if spec.start is None:
        return None
    saved = open_checkpoint(Path(spec.start.path), spec.start.trust_pickle)
    # Its checksums are of whole chunks, of which a rank may go on to read only a part.
    if saved.manifest is not None and isinstance(found := _verified(lambda: saved, process_groups, on_progress), str):
        raise CheckpointError(f"Cannot start from that checkpoint: {found}.")
    return ResumePoint(saved, spec.start)


def _verified(
    opening: Callable[[], SavedState], process_groups: ProcessGroups, on_progress: Callable[[], None]
) -> SavedState | str:
    """Each rank checks its share of the bytes, and all get the first fault that any finds."""

    def verify(piece: Piece) -> None:
        piece.verify()
        on_progress()

    fault = None
    try:
        saved = opening()
        pieces = list(saved.share_of_pieces(process_groups.runtime.rank, process_groups.runtime.size))
        size = sum(tensor.nbytes for tensor in saved.stored_tensors()) if process_groups.runtime.size == 1 else 0
        for_each(verify, pieces, size)
    except DamagedCheckpoint as error:
        fault = str(error)
    return next(filter(None, process_groups.runtime.allgather(fault)), None) or saved


def changed_circumstances(saved: SavedState, spec: AttemptSpec, run: Run) -> Iterator[str]:
    manifest = saved.manifest
    assert manifest is not None
    conditions: dict[str, tuple[Any, Any]] = {
        "number of ranks": (manifest.runtime.ranks, run.backend.distributed.size),
        "device": (manifest.runtime.device, run.backend.device.type),
        "thread count": (manifest.runtime.threads, torch.get_num_threads()),
        "torch version": (manifest.runtime.torch, str(torch.__version__)),
        "epoch length": (saved.parts["sequencer"]["epoch_length"], run.epoch_length),
    }
    if manifest.runtime.ranks > 1 and run.backend.distributed.size > 1:
        conditions["backend"] = manifest.runtime.backend, run.backend.name
    if manifest.runtime.backend == run.backend.name:
        conditions["mesh"] = manifest.trial.config.get("runtime", {}).get("mesh"), spec.config.runtime.mesh
    for name, (before, now) in conditions.items():
        if before != now:
            yield f"The {name} was {before} and is now {now}, so results may differ from an uninterrupted run's."
    hparams = spec.config.secrets.hidden_in(spec.hparams)  # as a manifest has them
    for name in manifest.hyperparameters | hparams:
        before, now = (json.dumps(values.get(name)) for values in (manifest.hyperparameters, hparams))
        if before != now:
            yield f"Hyperparameter {name} was {before} and is now {now}."


def was_given_other_hyperparameters(saved: SavedState, spec: AttemptSpec) -> bool:
    """Return whether the config has changed them. Those that a script makes up may differ at every start."""
    if (manifest := saved.manifest) is None:
        return False
    before = manifest.hyperparameters, manifest.trial.config.get("hyperparameters")
    now = spec.config.secrets.hidden_in(spec.hparams), spec.config.as_shown()["hyperparameters"]
    return not any(map(_are_alike, before, now))


def is_built_as_it_was_saved(saved: SavedState, spec: AttemptSpec, run: Run, total_batches: int) -> bool:
    """Return whether the code and all that a trial derives its settings from are those of the checkpoint."""
    if (manifest := saved.manifest) is None:
        return False
    counters, config = saved.parts.get("sequencer", {}), spec.config.as_shown()
    before = {
        "code": manifest.files[CODE_FILE].head_xxh3 if CODE_FILE in manifest.files else None,
        "inputs": [manifest.hyperparameters, *map(manifest.trial.config.get, _READ_BY_TRIALS)],
        "lengths": [counters.get("total_batches"), counters.get("epoch_length"), manifest.runtime.ranks],
    }
    now = {
        "code": checksum_of(spec.code_archive),
        "inputs": [spec.config.secrets.hidden_in(spec.hparams), *map(config.get, _READ_BY_TRIALS)],
        "lengths": [total_batches, run.epoch_length, run.backend.distributed.size],
    }
    return _are_alike(before, now)


def _are_alike(before: object, now: object) -> bool:
    return json.dumps(before, sort_keys=True) == json.dumps(now, sort_keys=True)  # through JSON, NaN equals itself
