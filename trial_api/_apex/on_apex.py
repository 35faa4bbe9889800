"""The opt levels on `apex.amp` itself, which needs CUDA and was last part of Apex 25.05."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from trial_api._apex import masters
from trial_api._apex.base import AmpState, ApexAmp
from trial_api._apex.options import ApexOptions


def installed_amp() -> Any:
    try:
        from apex import amp
    except Exception:  # PyPI's package of that name is a web toolkit, and an old build fails in many ways
        return None
    return amp if hasattr(amp, "scale_loss") else None


class ApexOnApex(ApexAmp):
    def __init__(
        self, amp: Any, options: ApexOptions, models: list[torch.nn.Module], optimizers: list[torch.optim.Optimizer]
    ) -> None:
        super().__init__(options, optimizers)
        self._amp = amp
        originals = masters.originals_of(models if options.has_master_weights else ())
        amp.initialize(
            models,
            optimizers,
            opt_level=options.opt_level,
            cast_model_outputs=options.cast_model_outputs,
            num_losses=options.num_losses,
            verbosity=options.verbosity,
            min_loss_scale=options.min_loss_scale,
            max_loss_scale=options.max_loss_scale,
            **options.overrides,
        )
        if options.has_master_weights:
            for optimizer in optimizers:
                _link_masters(optimizer, originals)
            masters.save_masters_of(models)

    @contextlib.contextmanager
    def _scaling(self, loss: torch.Tensor, loss_id: int) -> Iterator[torch.Tensor]:
        with self._amp.scale_loss(loss, self._optimizers, loss_id=loss_id, delay_overflow_check=True) as scaled:
            yield scaled
        # Apex would note the skip by replacing `step`, where no checkpoint could find it.
        if self._amp._amp_state.loss_scalers[loss_id].update_scale():
            self._overflowed = set(range(len(self._optimizers)))

    def _amp_state(self) -> AmpState:
        return dict(self._amp.state_dict())

    def _load_amp_state(self, state: AmpState) -> None:
        self._amp.load_state_dict(state)


def _link_masters(optimizer: Any, originals: masters.Originals) -> None:
    """Create Apex's masters now, and link them. Apex would wait for the first backward pass, and never save them."""
    optimizer._amp_lazy_init()
    stash = optimizer._amp_stash
    for weight, master in zip(stash.all_fp16_params, stash.all_fp32_from_fp16_params, strict=True):
        master.detach().copy_(originals[weight])
        masters.link(weight, master)
