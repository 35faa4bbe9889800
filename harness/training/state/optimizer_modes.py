"""Follows a trial's calls of `train()` and `eval()` on its optimizers.

A schedule-free optimizer keeps one set of weights in the model for training, and `eval()` puts another there. The way
back is not exact, so the runtime never switches such an optimizer on its own account.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from harness.checkpoint.format import shards
from harness.checkpoint.state.mode_flags import ModeFlags
from harness.checkpoint.state.names import named_parameters
from harness.checkpoint.state.part import Part
from harness.checkpoint.state.validated_weights import VALIDATED_WEIGHTS, ValidatedWeights, are_equal
from harness.ranks import Ranks
from trial_api import TrialError
from trial_api._runtime import Run, has_modes, optimizers_inside, parameters_of

_Switch = tuple[int, str]  # an optimizer's index, and the mode that it is asked to take
_OPPOSITE = {"train": "eval", "eval": "train"}


class OptimizerModes:
    def __init__(self, run: Run, ranks: Ranks) -> None:
        self._run = run
        self._ranks = ranks
        inner = optimizers_inside(*run.optimizers)
        self._optimizers: list[Any] = list(filter(has_modes, [*run.optimizers, *inner]))
        self._parameters = functools.partial(named_parameters, run.models, run.optimizers, inner)
        self._validated = ValidatedWeights(self._parameters, self._last_batch)
        self._flags = ModeFlags(self._optimizers)

    def parts(self) -> dict[str, Part]:
        parts: dict[str, Part] = {VALIDATED_WEIGHTS: self._validated} if self._optimizers else {}
        if self._flags.flags:
            parts["optimizer_modes"] = self._flags
        return parts

    def _last_batch(self) -> int:
        return self._run.initial_batch - 1 if self._run.batch_idx is None else self._run.batch_idx

    def _trained(self) -> dict[str, torch.Tensor]:
        listed = set(parameters_of(*self._optimizers))
        trained = {name: each for name, each in self._parameters().items() if each.requires_grad or each in listed}
        return {name: each.detach() for name, each in trained.items() if not torch.nn.parameter.is_lazy(each)}

    def _copy_of_trained(self) -> dict[str, torch.Tensor]:
        trained = self._trained().items()
        return {name: each.clone() if shards.is_sharded(each) else each.to("cpu", copy=True) for name, each in trained}

    @contextlib.contextmanager
    def validating(self) -> Iterator[None]:
        """Wrap a validation on every rank, and keep the weights that it evaluates if it switches away from them."""
        if not self._optimizers:
            yield
            return
        switches: list[_Switch] = []
        weights: dict[str, torch.Tensor] = {}
        is_settled = False

        def before_switch(switch: _Switch) -> None:
            nonlocal is_settled
            if switch in [each for each in switches if each[0] == switch[0]][-1:]:
                return
            if switch[1] == "train" and not is_settled:
                # Unless `eval()` was called before the validation, the weights that count come after one in it.
                is_settled = any(mode == "eval" for _, mode in switches)
                if is_settled or not weights:
                    weights.update(self._copy_of_trained())
            switches.append(switch)

        self._validated.keep({})
        with self._watching(before_switch):
            yield
            self._catch_up_with_rank_0(switches)
        self._validated.keep(weights)

    def _catch_up_with_rank_0(self, own: list[_Switch]) -> None:
        """Make the switches that this rank has missed by evaluating fewer batches, or the weights would drift apart."""
        chiefs, *others = self._ranks.allgather(own)
        if any(theirs != chiefs for theirs in others) and any(map(shards.is_sharded, parameters_of(*self._optimizers))):
            raise TrialError(
                "The ranks called the optimizer's eval() and train() at different points of a validation, so they "
                "evaluated shards of different weights. Call them in on_validation_start and on_validation_end."
            )
        pairs = enumerate(zip(own, chiefs, strict=False))
        made = next((index for index, (ours, theirs) in pairs if ours != theirs), len(own))
        for index, mode in chiefs[made:]:
            getattr(self._optimizers[index], mode)()

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Wrap a checkpoint hook. Whatever it switches is switched back, and the weights get their exact bits again."""
        before: dict[str, torch.Tensor] = {}
        began_in: dict[int, str] = {}

        @contextlib.contextmanager
        def first_switch(index: int, mode: str) -> Iterator[None]:
            earlier = self._copy_of_trained()
            yield
            has_moved = not all(are_equal(earlier[name], each) for name, each in self._trained().items())
            if has_moved:
                began_in[index] = _OPPOSITE[mode]
                before.update(earlier | before)

        def around_switch(switch: _Switch) -> contextlib.AbstractContextManager[None] | None:
            return None if switch[0] in began_in else first_switch(*switch)

        with self._watching(around_switch):
            yield
        for index, mode in began_in.items():
            getattr(self._optimizers[index], mode)()
        if before:
            for name, weight in self._trained().items():
                weight.copy_(before[name])

    @contextlib.contextmanager
    def _watching(self, notify: Callable[[_Switch], contextlib.AbstractContextManager[None] | None]) -> Iterator[None]:
        """Call `notify` before each switch that the trial makes, and make the switch in the context that it returns."""
        is_switching = False

        def switch(method: Callable[..., Any], index: int, mode: str, *args: Any, **kwargs: Any) -> Any:
            nonlocal is_switching
            if is_switching:  # An optimizer passes the call on to the one inside it.
                return method(*args, **kwargs)
            is_switching = True
            try:
                is_negated = any(value is False for value in (*args, *kwargs.values()))
                with notify((index, _OPPOSITE[mode] if is_negated else mode)) or contextlib.nullcontext():
                    return method(*args, **kwargs)
            finally:
                is_switching = False

        with contextlib.ExitStack() as stack:
            for index, optimizer in enumerate(self._optimizers):
                attributes = vars(optimizer)
                for mode in _OPPOSITE:
                    if mode in attributes:
                        stack.callback(attributes.update, {mode: attributes[mode]})
                    else:
                        stack.callback(attributes.pop, mode)
                    attributes[mode] = functools.partial(switch, getattr(optimizer, mode), index, mode)
            yield
