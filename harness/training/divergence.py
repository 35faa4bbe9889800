"""Notices weights that are no longer finite, and in the replay that follows finds the batch that made them so."""

import enum
import logging
from collections.abc import Iterable, Iterator, Mapping

import torch

from harness.checkpoint.state.names import bare_name, named_parameters
from harness.checkpoint.write.pages import bytes_to_spread, for_each
from harness.protocol.faults import Fault
from harness.protocol.spec import AttemptSpec
from harness.ranks import combined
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
    """Checks the parameters that the optimizers train, their state, and normalization layers' running statistics.

    Other buffers are left alone, since they may hold masks or placeholders. A check is a collective, and raises on
    every rank.
    """

    def __init__(self, live: LiveTrial, spec: AttemptSpec) -> None:
        self._live, self._run = live, live.run
        self._suspect_until = spec.restart_state.suspect_until
        self.skipped_batches = frozenset(spec.restart_state.skipped_batches)
        steps_skipped = len({batch // live.run.aggregation_frequency for batch in self.skipped_batches})
        self._most_skipped = spec.config.runtime.max_skipped_steps
        self._may_skip = steps_skipped < self._most_skipped and spec.replay is None
        # A model may be built with infinities on purpose, as a CRF's forbidden transitions are.
        self._tolerated = {} if live.backend.is_lazy else self._own_defects()
        self._checked_at: int | None = None
        self._first_bad_gradient: int | None = None  # of the batches since the last optimizer step

    def note_started(self) -> None:
        """Tolerate the infinities that came with a checkpoint or from `on_training_start` too."""
        self._tolerated = dict.fromkeys(self._own_defects(), _Defect.INFINITE) | self._tolerated

    def check(self, batches: int, may_have_changed: bool = True) -> None:
        """Raise NotFinite unless the weights are sound. This reads each weight once, if it may have changed."""
        last_sound, self._checked_at = self._checked_at, batches
        if not (defects := self._new_defects(may_have_changed)):
            return
        if batches == self._suspect_until:  # This is the replay, and it has found no batch to blame.
            fix = "No batch did that, so look at the callbacks, the validation and the checkpoint that it began with."
            message = f"The trial diverged after {batches} batches: {_describe(defects)}. {fix}"
            raise NotFinite(message, Fault("diverged", batches))
        since = "" if last_sound in (None, batches) else f", and were sound after {last_sound}"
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
        if batch_idx in self.skipped_batches:
            fix = "That batch was skipped, so look at the callbacks and the checkpoint that it began with."
        elif self._may_skip:
            size = self._run.aggregation_frequency
            step = range(batch_idx // size * size, batch_idx // size * size + size)
            skips = tuple(each for each in step if each >= checkpointed_at)
            message = f"The weights diverge {finding} Going on without batch {abbreviate(list(map(str, skips)))}."
            return NotFinite(message, Fault("skippable", first, skips=skips))
        elif self._most_skipped:
            fix = f"runtime.max_skipped_steps ({self._most_skipped}) is used up."
        else:
            fix = "Lower the learning rate, clip the gradients, or skip such batches with runtime.max_skipped_steps."
        return NotFinite(f"The trial diverged {finding} {fix}", Fault("diverged", first))

    def _new_defects(self, may_have_changed: bool = True) -> dict[str, _Defect]:
        found = self._own_defects() if may_have_changed else {}
        own = {n: each for n, each in found.items() if each > self._tolerated.get(n, _Defect.NONE)}
        return combined(
            self._live.ranks, own, lambda everywhere: {k: v for each in everywhere for k, v in each.items()}
        )

    def _own_defects(self) -> dict[str, _Defect]:
        models, optimizers = self._run.models, self._run.optimizers
        trained = {each: _state_of(each, optimizers) for each in parameters_of(*optimizers) if each.requires_grad}
        statistics = {
            (index, name): buffer
            for index, model in enumerate(models)
            for name, buffer in model.named_buffers()
            if name.endswith(("running_mean", "running_var"))
        }
        moments = (tensor for state in trained.values() for tensor in state.values())
        if self._sums_are_finite([*trained, *statistics.values(), *moments]):
            return {}
        parameters = {name: each for name, each in named_parameters(models, optimizers).items() if each in trained}
        others = {f"models/{i}/{bare_name(models[i], name)}": each for (i, name), each in statistics.items()}
        defects = self._defects_in(parameters | others)
        # The state of a parameter that is not finite tells nothing more, and may copy infinities that are meant.
        states = {name: trained[each] for name, each in parameters.items() if name not in defects}
        return defects | self._defects_in(
            {f"the optimizer's {key} of {name}": each for name, state in states.items() for key, each in state.items()}
        )

    def _has_bad_gradients(self) -> bool:
        """Return False under a loss scaler, whose gradients overflow in the ordinary course of training."""
        precision = self._run.precision
        gradients = (each.grad for each in parameters_of(*self._run.optimizers) if each.grad is not None)
        is_scaled = precision.apex is not None or (precision.scaler is not None and precision.scaler.is_enabled())
        return not is_scaled and not all(self._live.ranks.allgather(self._sums_are_finite(gradients)))

    def _readable(self, tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
        with_values = (each for each in tensors if not (torch.nn.parameter.is_lazy(each) or each.is_meta))
        return map(self._live.backend.readable, with_values)

    def _sums_are_finite(self, tensors: Iterable[torch.Tensor]) -> bool:
        """Return True only if every element is finite. A sum needs no memory, and one wait serves a whole device."""
        by_device: dict[torch.device, list[torch.Tensor]] = {}

        def add_sum(part: torch.Tensor) -> None:
            by_device.setdefault(part.device, []).append(part.sum(dtype=torch.float32 if part.itemsize < 4 else None))

        parts = list(self._readable(tensors))
        for_each(add_sum, parts, bytes_to_spread(parts))
        return all(bool(torch.stack(sums).isfinite().all()) for sums in by_device.values())

    def _defects_in(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, _Defect]:
        defects = {}
        for name, tensor in tensors.items():
            for part in self._readable([tensor]):
                if not part.isfinite().all():
                    defects[name] = _Defect.NAN if part.isnan().any() else _Defect.INFINITE
        return defects


def _state_of(parameter: torch.Tensor, optimizers: Iterable[torch.optim.Optimizer]) -> dict[str, torch.Tensor]:
    """Return the optimizers' values for each element of the parameter. An infinite one freezes that element."""
    states = (getattr(optimizer, "state", {}).get(parameter) for optimizer in optimizers)
    return {
        key: value
        for state in states
        if isinstance(state, dict)
        for key, value in state.items()
        if isinstance(value, torch.Tensor) and value.is_floating_point() and value.shape == parameter.shape
    }


def _describe(defects: Mapping[str, _Defect]) -> str:
    (name, defect), others = next(iter(defects.items())), len(defects) - 1
    more = f", and {others} more {'tensors are' if others > 1 else 'tensor is'} not finite" if others else ""
    return f"{abbreviate([name])} has {'NaN' if defect is _Defect.NAN else 'an infinity'}{more}"
