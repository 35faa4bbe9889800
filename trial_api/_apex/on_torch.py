"""Apex's opt levels without Apex.

`GradScaler` itself will not do: it has no bounds and no static scale, refuses fp16 gradients, and unscales once in a
step, where a trial written for Apex finds its gradients unscaled after every backward pass. Its kernel is used.
"""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from trial_api._apex.base import GROWTH_INTERVAL, AmpState, ApexAmp
from trial_api._apex.casts import cast_model
from trial_api._apex.masters import Masters, originals_of, save_masters_of
from trial_api._apex.options import ApexOptions
from trial_api._backend import Backend
from trial_api._optimizers import match_state_to_parameters, parameters_of
from trial_api._torch_internals import sparse_values, unscale_and_find_overflow

_log = logging.getLogger("trial_api")
_FIRST_SCALE = 2.0**16


@dataclass
class _Scale:
    loss_scale: float
    unskipped: int = 0


class ApexOnTorch(ApexAmp):
    def __init__(
        self,
        options: ApexOptions,
        models: list[torch.nn.Module],
        optimizers: list[torch.optim.Optimizer],
        backend: Backend,
    ) -> None:
        super().__init__(options, optimizers)
        self.autocast_dtype = torch.float16 if options.autocasts else None
        self._backend = backend
        self._scales = [_Scale(options.static_scale or self._clamp(_FIRST_SCALE)) for _ in range(options.num_losses)]
        originals = originals_of(models if options.has_master_weights else ())
        for model in models:
            cast_model(model, options)
        if originals:
            self._masters = {optimizer: Masters(optimizer, originals) for optimizer in optimizers}
            save_masters_of(models)
        for optimizer in optimizers:
            match_state_to_parameters(optimizer)

    @contextlib.contextmanager
    def _scaling(self, loss: torch.Tensor, loss_id: int) -> Iterator[torch.Tensor]:
        scale = self._scales[loss_id]
        if self._options.static_scale == 1:
            yield loss.float()
            return
        for earlier in self._gradients():  # accumulated gradients are about to be unscaled again, with the new ones
            earlier.mul_(scale.loss_scale)
        yield loss.float() * scale.loss_scale
        found = self._unscale(scale.loss_scale)
        if self._options.static_scale is None:
            self._update(loss_id, overflowed=any(self._backend.distributed.allgather(bool(found.item()))))

    def _gradients(self) -> list[torch.Tensor]:
        gradients = self._backend.gradients(list(dict.fromkeys(parameters_of(*self._optimizers))))
        return [(sparse_values(gradient) if gradient.is_sparse else gradient).detach() for gradient in gradients]

    def _unscale(self, scale: float) -> torch.Tensor:
        """Unscale the gradients in place, and return 1 if any is not finite."""
        found, inverse = (torch.tensor([value], device=self._backend.device) for value in (0.0, 1 / scale))
        gradients = [gradient for gradient in self._gradients() if gradient.numel()]
        for dtype in dict.fromkeys(gradient.dtype for gradient in gradients):
            unscale_and_find_overflow([g for g in gradients if g.dtype == dtype], found, inverse)
        return found

    def _update(self, loss_id: int, overflowed: bool) -> None:
        scale = self._scales[loss_id]
        if overflowed:
            scale.loss_scale, scale.unskipped = self._clamp(scale.loss_scale / 2), 0
            self._overflowed = set(range(len(self._optimizers)))
            for gradient in self._gradients():  # otherwise the next loss would seem to overflow too
                gradient.zero_()
            if self._options.verbosity:
                _log.info("Loss %d overflowed, so a step is skipped. Its scale is now %g.", loss_id, scale.loss_scale)
        elif scale.unskipped + 1 >= GROWTH_INTERVAL:
            scale.loss_scale, scale.unskipped = self._clamp(scale.loss_scale * 2), 0
        else:
            scale.unskipped += 1

    def _clamp(self, scale: float) -> float:
        return min(max(scale, self._options.min_loss_scale or 0), self._options.max_loss_scale)

    def _amp_state(self) -> AmpState:
        return {f"loss_scaler{index}": dict(vars(scale)) for index, scale in enumerate(self._scales)}

    def _load_amp_state(self, state: AmpState) -> None:
        self._scales = [_Scale(self._clamp(float(s["loss_scale"])), int(s["unskipped"])) for s in state.values()]
