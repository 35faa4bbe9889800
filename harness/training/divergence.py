"""Notices weights that are no longer finite, and in the replay that follows finds the batch that made them so."""

import enum
import logging
from collections.abc import Iterable, Mapping

import torch

from harness.checkpoint.format import shards
from harness.checkpoint.state.names import named_parameters
from harness.protocol.faults import Fault
from harness.protocol.spec import AttemptSpec
from harness.text import abbreviate
from harness.training.live_trial import LiveTrial
from harness.training.reporting.failures import NotFinite
from trial_api._runtime import parameters_of

_log = logging.getLogger("harness")


class _Defect(enum.IntEnum):
    NONE = 0
    INFINITE = 1
    NAN = 2


class DivergenceWatch:
    """Checks the parameters that the optimizers train. Its checks are collectives, and raise on every rank."""

    def __init__(self, live: LiveTrial, spec: AttemptSpec) -> None:
        self._live, self._run = live, live.run
        self._suspect_until = spec.restart_state.suspect_until
        self.skipped_batches = frozenset(spec.restart_state.skipped_batches)
        steps_skipped = len({batch // live.run.aggregation_frequency for batch in self.skipped_batches})
        self._most_skipped = spec.config.runtime.max_skipped_steps
        self._may_skip = steps_skipped < self._most_skipped and spec.replay is None
        # A model may be built with infinities on purpose, as a CRF's forbidden transitions are.
        self._tolerated = self._own_defects()
        self._checked_at: int | None = None
        self._first_bad_gradient: int | None = None  # of the batches since the last optimizer step

    def note_restored(self) -> None:
        """Tolerate the infinities that came with a checkpoint too."""
        self._tolerated = dict.fromkeys(self._own_defects(), _Defect.INFINITE) | self._tolerated

    def check(self, batches: int) -> None:
        """Raise NotFinite unless the weights are sound. This reads each weight once."""
        last_sound, self._checked_at = self._checked_at, batches
        if last_sound != batches and (defects := self._new_defects()):
            since = "" if last_sound is None else f", and were sound after {last_sound}"
            message = f"The weights are not finite after {batches} batches{since}: {_describe(defects)}."
            raise NotFinite(message, Fault("nonfinite", batches))

    def is_suspect(self, batch_idx: int) -> bool:
        return batch_idx < self._suspect_until

    def check_suspect(self, batch_idx: int, checkpointed_at: int) -> bool:
        """Raise NotFinite if this batch of a replay has spoiled the weights. Return whether the replay has passed."""
        if defects := self._new_defects():
            raise self._blame(batch_idx, defects, checkpointed_at)
        self._checked_at = batch_idx + 1
        if self._run.ends_accumulation(batch_idx):
            self._first_bad_gradient = None
        elif self._first_bad_gradient is None and self._has_bad_gradients():
            self._first_bad_gradient = batch_idx
        if has_passed := batch_idx + 1 == self._suspect_until:
            _log.warning(
                "The weights stayed finite in this replay, so the fault was the machine's, or came from something "
                "that does not repeat. Training goes on. If it happens again, check the hardware."
            )
        return has_passed

    def _blame(self, batch_idx: int, defects: Mapping[str, _Defect], checkpointed_at: int) -> NotFinite:
        first = batch_idx if self._first_bad_gradient is None else self._first_bad_gradient
        finding = f"at batch {first}, counting from 0 as batch_idx does: {_describe(defects)}."
        if self._may_skip:
            size = self._run.aggregation_frequency
            step = range(batch_idx // size * size, batch_idx // size * size + size)
            skips = tuple(each for each in step if each >= checkpointed_at)
            message = f"The weights diverge {finding} Going on without batch {abbreviate(list(map(str, skips)))}."
            return NotFinite(message, Fault("skippable", first, skips=skips))
        fix = "Lower the learning rate, clip the gradients, or skip such batches with runtime.max_skipped_steps."
        if self._most_skipped:
            fix = f"runtime.max_skipped_steps ({self._most_skipped}) is used up."
        return NotFinite(f"The trial diverged {finding} {fix}", Fault("diverged", first))

    def _new_defects(self) -> dict[str, _Defect]:
        own = {n: each for n, each in self._own_defects().items() if each > self._tolerated.get(n, _Defect.NONE)}
        return {name: defect for found in self._live.ranks.allgather(own) for name, defect in found.items()}

    def _own_defects(self) -> dict[str, _Defect]:
        in_order = [each for each in parameters_of(*self._run.optimizers) if each.requires_grad]
        if _sums_are_finite(in_order):
            return {}
        trained = set(in_order)
        named = named_parameters(self._run.models, self._run.optimizers).items()
        defects = {name: _defect_of(part) for name, each in named if each in trained for part in _local_parts([each])}
        return {name: defect for name, defect in defects.items() if defect}

    def _has_bad_gradients(self) -> bool:
        """Return False under a loss scaler, whose gradients overflow in the ordinary course of training."""
        precision = self._run.precision
        gradients = (each.grad for each in parameters_of(*self._run.optimizers) if each.grad is not None)
        is_scaled = precision.apex is not None or (precision.scaler is not None and precision.scaler.is_enabled())
        return not is_scaled and not all(self._live.ranks.allgather(_sums_are_finite(gradients)))


def _local_parts(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    with_values = (each for each in tensors if not (torch.nn.parameter.is_lazy(each) or each.is_meta))
    return [shards.local_part(each.detach())[0] for each in with_values]


def _sums_are_finite(tensors: Iterable[torch.Tensor]) -> bool:
    """Return True only if every element is finite. A sum needs no memory, and one wait serves a whole device."""
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for part in _local_parts(tensors):
        by_device.setdefault(part.device, []).append(part.sum(dtype=torch.float32 if part.itemsize < 4 else None))
    return all(bool(torch.stack(sums).isfinite().all()) for sums in by_device.values())


def _defect_of(tensor: torch.Tensor) -> _Defect:
    return _Defect.NAN if tensor.isnan().any() else _Defect.INFINITE if tensor.isinf().any() else _Defect.NONE


def _describe(defects: Mapping[str, _Defect]) -> str:
    (name, defect), others = next(iter(defects.items())), len(defects) - 1
    more = f", and {others} more {'tensors are' if others > 1 else 'tensor is'} not finite" if others else ""
    return f"{abbreviate([name])} has {'NaN' if defect is _Defect.NAN else 'an infinity'}{more}"
