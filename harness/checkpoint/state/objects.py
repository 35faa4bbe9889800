"""Schedulers, callbacks, scalers, reducers, and whatever else a trial wraps."""

import collections
from collections.abc import Callable, Mapping
from typing import Any

import torch

from harness.checkpoint.errors import CheckpointError
from harness.checkpoint.format import shards
from harness.checkpoint.format.lazy_tensor import Loader, StoredTensor, leaves
from harness.checkpoint.restore.report import Mismatch, MismatchKind, RestoreReport
from harness.checkpoint.state.aliases import ModuleTensors
from harness.checkpoint.state.hook_view import AMP_STATE
from harness.checkpoint.state.models import ModelWeights
from harness.checkpoint.state.part import Apply, Part
from trial_api._runtime import get_state, set_state

_IDENTIFYING_SETTINGS = {
    *("T_max", "T_0", "total_steps", "total_iters", "t_initial", "milestones", "step_size", "gamma", "lr_lambdas"),
    *("patience", "power", "start_factor"),
}


class ObjectState(Part):
    def __init__(self, thing: Any, per_rank: bool = False, is_bookkeeping: bool = False) -> None:
        self.thing = thing
        self.per_rank = per_rank
        self.is_bookkeeping = is_bookkeeping

    def capture(self) -> Any:
        return get_state(self.thing)

    def match(self, name: str, saved: Any, report: RestoreReport) -> Apply:
        if report.is_same_trial:
            return lambda: set_state(self.thing, saved)
        if isinstance(self.thing, torch.nn.Module):
            return ModelWeights(self.thing).match(name, saved, report)
        typed = _with_keys_like(self.capture(), saved)

        def apply() -> None:
            try:
                set_state(self.thing, typed)
            except KeyError as error:
                raise CheckpointError(
                    f"The saved state of {name} lacks {error}, which its load_state_dict asks for. "
                    "To go on without it, pass --weights-only, which restores the models alone."
                ) from None

        return apply

    def module_tensors(self, saved: Any) -> ModuleTensors | None:
        is_a_module = isinstance(self.thing, torch.nn.Module) and isinstance(saved, Mapping)
        return ModuleTensors(self.thing, saved) if is_a_module else None


def _with_keys_like(live: Any, saved: Any) -> Any:
    """Restore the integer keys that sharded savers turn into text. A MultiStepLR would lose its milestones."""
    if isinstance(live, list) and isinstance(saved, list) and len(live) == len(saved):
        return list(map(_with_keys_like, live, saved))
    if not (isinstance(live, Mapping) and type(saved) is dict):
        return saved
    if live and all(type(key) is int for key in live) and all(str(key).isdecimal() for key in saved):
        saved = {int(key): value for key, value in saved.items()}
    typed = {key: _with_keys_like(live.get(key), value) for key, value in saved.items()}
    return collections.Counter(typed) if isinstance(live, collections.Counter) else typed


class ShardableState(ObjectState):
    """An object that may hold sharded tensors, as an average of sharded weights does."""

    def __init__(self, thing: Any, sharded_parameters: Callable[[], list[torch.Tensor]], is_bookkeeping: bool) -> None:
        super().__init__(thing, per_rank=True, is_bookkeeping=is_bookkeeping)
        self._sharded_parameters = sharded_parameters

    def load(self, saved: Any, loader: Loader) -> Any:
        live = {path: leaf for path, leaf in leaves(self.capture()) if isinstance(leaf, torch.Tensor)}
        by_shape = {tuple(parameter.shape): parameter for parameter in self._sharded_parameters()}
        templates: dict[StoredTensor, Any] = {}
        for path, leaf in leaves(saved):
            if isinstance(leaf, StoredTensor):  # a fresh object may not have made its tensors yet
                templates[leaf] = live.get(path, by_shape.get(leaf.shape) if leaf.sharding else None)
        return loader.load(saved, models={leaf: each for leaf, each in templates.items() if shards.is_sharded(each)})


class ScalerState(ObjectState):
    def match(self, name: str, saved: Any, report: RestoreReport) -> Apply:
        # A disabled scaler has an empty state, and an enabled one refuses to load that.
        if bool(saved) != bool(self.capture()):
            report.restored.remove(name)
            (report.unused if saved else report.missing).append(name)
            return lambda: None
        before, now = (len(state.get(AMP_STATE, ())) for state in (saved, self.capture()))
        if before and not now:
            only = f", from the first of its {before} loss scales" if before > 1 else ""
            report.adapted.append(f"Apex's amp_state is read as the state of torch's scaler{only}.")
        elif now and not before:
            report.adapted.append("The state of torch's scaler is read as Apex's amp_state.")
        elif before != now:
            report.adapted.append(f"amp_state has {before} loss scales, and num_losses is now {now}.")
        return super().match(name, saved, report)


class SchedulerState(ObjectState):
    def match(self, name: str, saved: Any, report: RestoreReport) -> Apply:
        live = self.capture()
        only_saved, only_live = _signature(saved) - _signature(live), _signature(live) - _signature(saved)
        if only_saved or only_live:  # torch would take any scheduler's state, and go wrong quietly
            cause = "the scheduler is of another kind. Build the one that saved it, or use --weights-only."
            shown = ", ".join(sorted(only_saved)) or "-", ", ".join(sorted(only_live)) or "-"
            report.mismatches.append(Mismatch(MismatchKind.DIFFERENT, name, *shown, cause))
        return super().match(name, saved, report)


def _signature(scheduler: Mapping[str, Any], prefix: str = "") -> set[str]:
    """Return the settings that tell torch's schedulers apart, and that every version of each one has."""
    own = {prefix + key for key in scheduler.keys() & _IDENTIFYING_SETTINGS}
    inner = enumerate(scheduler.get("_schedulers") or ())
    return own.union(*(_signature(each, f"{prefix}{index}/") for index, each in inner if isinstance(each, Mapping)))


class Format1Reducer(Part):
    """A reducer without a `state_dict`, whose attributes format 1 saved here. Now they are among the trial's."""

    per_rank = is_bookkeeping = True

    def __init__(self, reducer: Any) -> None:
        self._reducer = reducer

    def capture(self) -> dict[str, Any]:
        return {}

    def match(self, name: str, saved: Any, report: RestoreReport) -> Apply:
        if left_out := saved.get("left_out"):
            report.adapted.append(
                f"These attributes of {name} were not saved, and start afresh: {', '.join(left_out)}."
            )
        return lambda: vars(self._reducer).update(saved.get("attributes", {}))
