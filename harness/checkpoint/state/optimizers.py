"""Optimizer state, keyed by parameter name instead of position."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from harness.checkpoint.format import shards
from harness.checkpoint.format.lazy_tensor import Loader, StoredTensor, leaves, map_leaves
from harness.checkpoint.restore.preloading import Destinations
from harness.checkpoint.restore.report import Mismatch, MismatchKind, RestoreReport
from harness.checkpoint.state.models import NamedTensors, loaded_like, shape_of
from harness.checkpoint.state.part import Apply, Part
from harness.checkpoint.state.state_dtypes import StateDtypes
from harness.text import abbreviate
from trial_api._runtime import has_step_hooks, torch_internals, with_inner_optimizers

SCHEDULER_KEYS = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}
# These say how a step is computed, which depends on the machine and on torch. They are no part of the state.
IMPLEMENTATION_KEYS = {"foreach", "fused", "capturable", "differentiable", "param_names"}
_DECOUPLED = "decoupled_weight_decay"
_LATER_KEYS = {"amsgrad", "maximize", _DECOUPLED}  # older torch lacks them
_SHAPED_LIKE_THE_PARAMETER = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "sum"}
# These optimizers have the same settings, so only a slot of their state tells them apart.
_IDENTIFYING_SLOT = {
    "Adamax": "exp_inf",
    "NAdam": "mu_product",
    **dict.fromkeys(("Adam", "AdamW", "RAdam"), "exp_avg_sq"),
}
_OTHER_KIND = "the optimizer is of another kind. Build the one that saved it, or use --weights-only."
_OTHER_GROUPS = "the optimizer was built on other parameters, groups or order. Build it alike, or use --weights-only."


def has_torchs_shape(state: Any) -> bool:
    """Return whether the state can be keyed by parameter. An optimizer that combines others may save any shape."""
    groups = state.get("param_groups") if isinstance(state, Mapping) else None
    if not (isinstance(groups, list | tuple) and isinstance(state.get("state"), Mapping)):
        return False
    keys = [group.get("params") if isinstance(group, Mapping) else None for group in groups]
    return all(isinstance(each, list | tuple) and all(isinstance(key, int | str) for key in each) for each in keys)


def parameter_keys(state: Mapping[str, Any]) -> list[Any]:
    return [key for group in state["param_groups"] for key in group["params"]]


def rekeyed(state: Mapping[str, Any], new_keys: list[Any] | range) -> dict[str, Any]:
    """Return an optimizer's state dict with its parameters, in order, called `new_keys`."""
    new = dict(zip(parameter_keys(state), new_keys, strict=True))
    return {
        **state,
        "state": {new.get(key, key): slots for key, slots in state["state"].items()},
        "param_groups": [{**group, "params": [new[key] for key in group["params"]]} for group in state["param_groups"]],
    }


class OptimizerState(Part):
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        parameters: NamedTensors,
        keeps_state_of: Callable[[torch.Tensor], bool] | None = None,
    ) -> None:
        """Pass `keeps_state_of` for an optimizer whose state is divided among the ranks."""
        self.optimizer = optimizer
        self.is_scattered = keeps_state_of is not None
        self._parameters = parameters
        self._keeps_state_of = keeps_state_of or (lambda _: True)

    def load(self, saved: Any, loader: Loader) -> Any:
        if not has_torchs_shape(saved):
            return loader.load(saved)
        # Which of the state this rank needs is known only once it is matched to the parameters.
        return {key: loader.load(value, keep_tensors_stored=key == "state") for key, value in saved.items()}

    def destinations(self, saved: Any) -> Destinations:
        parameters = self._parameters()
        if not has_torchs_shape(saved) or any(map(shards.is_sharded, parameters.values())):
            return {}
        slots = leaves(self._kept_here(saved["state"], parameters))
        return {leaf: None for _, leaf in slots if isinstance(leaf, StoredTensor)}

    def names_by_group(self) -> list[list[str]]:
        names = {id(parameter): name for name, parameter in self._parameters().items()}
        return [[names[id(parameter)] for parameter in group["params"]] for group in self.optimizer.param_groups]

    def capture(self) -> Any:
        state = self._state_dict()
        if not has_torchs_shape(state):
            return state
        return rekeyed(state, [name for group in self.names_by_group() for name in group])

    def match(self, name: str, saved: Any, report: RestoreReport) -> Apply:
        if not has_torchs_shape(saved):
            if not report.is_same_trial and has_torchs_shape(self._state_dict()):
                shown = ", ".join(map(str, saved)), "state, param_groups"
                report.mismatches.append(Mismatch(MismatchKind.DIFFERENT, name, *shown, _OTHER_GROUPS))
            return lambda: self._apply_as_it_is(name, saved, report)
        regrouped = self._match_grouping(name, saved, report)
        if regrouped is None:
            return lambda: None
        self._match_shapes(name, regrouped["state"], report)
        groups = list(regrouped["param_groups"])
        for index, live_group in enumerate(self.optimizer.param_groups):
            groups[index] = self._match_settings(f"{name} (group {index})", groups[index], live_group, report)
        return lambda: self._apply(name, {**regrouped, "param_groups": groups}, report)

    def _match_grouping(self, name: str, saved: dict[str, Any], report: RestoreReport) -> dict[str, Any] | None:
        """Return `saved` keyed by live names and grouped as the optimizer is to be, or None if that cannot be done."""
        live, groups = self.names_by_group(), [list(group["params"]) for group in saved["param_groups"]]
        keys, known = parameter_keys(saved), self._parameters()
        if not all(isinstance(key, str) for key in keys):
            if list(map(len, groups)) == list(map(len, live)):
                return rekeyed(saved, [key for group in live for key in group])
        elif unknown := [key for key in keys if key not in known]:
            for key in unknown:
                report.mismatches.append(
                    Mismatch(MismatchKind.UNEXPECTED, f"{name}/{key}", "state", "-", _OTHER_GROUPS)
                )
            return None
        elif report.is_same_trial and len(groups) >= len(live):
            if list(map(set, groups)) != list(map(set, live)):
                report.adapted.append(f"{name} takes its saved parameter groups, not those that it was built with.")
            return saved
        elif len(groups) == len(live) and all(
            set(old) & saved["state"].keys() <= set(new) for old, new in zip(groups, live, strict=True)
        ):
            regrouped = [{**group, "params": names} for group, names in zip(saved["param_groups"], live, strict=True)]
            return {**saved, "param_groups": regrouped}
        shown = (f"groups of {list(map(len, side))} parameters" for side in (groups, live))
        report.mismatches.append(Mismatch(MismatchKind.DIFFERENT, name, next(shown), next(shown), _OTHER_GROUPS))
        return None

    def _match_shapes(self, name: str, state: Mapping[Any, Any], report: RestoreReport) -> None:
        needed = _IDENTIFYING_SLOT.get(type(self.optimizer).__name__)
        if needed and any(isinstance(slots, Mapping) and slots and needed not in slots for slots in state.values()):
            report.mismatches.append(Mismatch(MismatchKind.MISSING, f"{name}/*/{needed}", "-", "state", _OTHER_KIND))
        if report.is_same_trial:
            return
        already_listed = {mismatch.name for mismatch in report.mismatches}
        for key, parameter in self._parameters().items():
            slots = state.get(key)
            if key in already_listed or not isinstance(slots, Mapping):
                continue
            for slot in slots.keys() & _SHAPED_LIKE_THE_PARAMETER:
                saved, live = shape_of(slots[slot]), shape_of(parameter)
                if None not in (saved, live) and saved != live:
                    found = Mismatch(
                        MismatchKind.MISSHAPEN, f"{name}/{key}/{slot}", str(saved), str(live), _OTHER_GROUPS
                    )
                    report.mismatches.append(found)
        fresh = [key for group in self.names_by_group() for key in group if key not in state]
        if state and fresh:
            report.adapted.append(f"{name} has no saved state for {abbreviate(fresh, 4)}.")

    def _match_settings(
        self, name: str, saved: dict[str, Any], live: dict[str, Any], report: RestoreReport
    ) -> dict[str, Any]:
        ignored = SCHEDULER_KEYS | IMPLEMENTATION_KEYS | _LATER_KEYS
        only_saved = sorted(map(str, saved.keys() - live.keys() - ignored))
        only_live = sorted(getattr(self.optimizer, "defaults", {}).keys() - saved.keys() - ignored)
        if only_saved and only_live:
            report.mismatches.append(
                Mismatch(MismatchKind.DIFFERENT, name, ", ".join(only_saved), ", ".join(only_live), _OTHER_KIND)
            )
        if report.is_a_warm_start:
            return self._own_settings(name, saved, live, report)
        kept = {key: value for key, value in saved.items() if report.is_same_trial or key not in IMPLEMENTATION_KEYS}
        settings = live | kept
        was, now = (side.get(_DECOUPLED, live.get(_DECOUPLED)) for side in (saved, live))
        if was != now and settings.get("weight_decay"):
            report.adapted.append(
                f"{name} was saved with {_DECOUPLED}={was} and is built with {now}, as Adam and AdamW differ. "
                "For its weight decay to act as it did, build the optimizer that saved it."
            )
        if "initial_lr" in live and "initial_lr" not in saved:
            # Most schedulers multiply the current rate, so it needs the factor that a warm-up has begun with.
            settings["lr"] = settings["lr"] * (live["lr"] / live["initial_lr"] if live["initial_lr"] else 1)
            report.adapted.append(
                f"{name} was saved without a scheduler, so the schedule starts at lr {settings['lr']}. "
                f"Its base rate is the trial's, {live['initial_lr']}."
            )
        elif "initial_lr" in saved and "initial_lr" not in live:
            report.adapted.append(f"{name} was saved with a scheduler and has none now, so lr no longer moves.")
        return settings

    @staticmethod
    def _own_settings(name: str, saved: dict[str, Any], live: dict[str, Any], report: RestoreReport) -> dict[str, Any]:
        """Return the trial's settings, with any counters that the optimizer has added to the group in training."""
        for key in sorted((saved.keys() & live.keys()) - {"params"} - SCHEDULER_KEYS - IMPLEMENTATION_KEYS, key=str):
            if not isinstance(live[key], torch.Tensor) and repr(saved[key]) != repr(live[key]):
                report.adapted.append(f"{name} {key} was {saved[key]} and is now {live[key]}.")
        added = {key: value for key, value in saved.items() if key not in SCHEDULER_KEYS | IMPLEMENTATION_KEYS}
        return added | live | {"params": saved["params"]}

    @contextlib.contextmanager
    def _keeping_dtypes(self, name: str, report: RestoreReport) -> Iterator[StateDtypes]:
        parameters = self._parameters()
        recast = {parameter for key, parameter in parameters.items() if key in report.recast}
        dtypes = StateDtypes(self.optimizer, recast, report.is_same_trial)
        with dtypes.keeping():
            yield dtypes
        if unusable := [key for key, parameter in parameters.items() if parameter in dtypes.unusable]:
            report.adapted.append(
                f"{name} cannot step with the saved types of its state, so that is converted for "
                f"{abbreviate(unusable, 4)}."
            )

    def _apply_as_it_is(self, name: str, saved: Any, report: RestoreReport) -> None:
        with self._keeping_dtypes(name, report):
            self.optimizer.load_state_dict(saved)

    def _apply(self, name: str, saved: dict[str, Any], report: RestoreReport) -> None:
        optimizer, parameters = self.optimizer, self._parameters()
        for index, group in enumerate(saved["param_groups"]):
            if index == len(optimizer.param_groups):
                optimizer.param_groups.append(dict(group, params=[]))
            optimizer.param_groups[index]["params"][:] = [parameters[key] for key in group["params"]]

        def by_parameter(state_dict: Mapping[str, Any]) -> dict[torch.Tensor, Any]:
            return {parameters[key]: slots for key, slots in state_dict["state"].items() if key in parameters}

        saved = {**saved, "state": self._own_state(saved["state"], parameters, report.is_same_trial)}
        with self._keeping_dtypes(name, report) as dtypes, _keeping_shared_objects(optimizer):
            state = self._load_state_dict(rekeyed(saved, range(len(parameter_keys(saved)))))
        dtypes.undo_own_casts(state, by_parameter(saved), lambda: by_parameter(self.capture()))

    def _own_state(
        self, state: Mapping[Any, Any], parameters: Mapping[str, torch.Tensor], is_same_trial: bool
    ) -> dict[Any, Any]:
        return {
            key: map_leaves(slots, functools.partial(_loaded_beside, parameters.get(key), is_same_trial))
            for key, slots in self._kept_here(state, parameters).items()
        }

    def _kept_here(self, state: Mapping[Any, Any], parameters: Mapping[str, torch.Tensor]) -> dict[Any, Any]:
        return {k: slots for k, slots in state.items() if k not in parameters or self._keeps_state_of(parameters[k])}

    def _state_dict(self) -> Any:
        return self.optimizer.state_dict()

    def _load_state_dict(self, state_dict: dict[str, Any]) -> Mapping[Any, Any]:
        """Load the state dict, and return the live state by parameter."""
        self.optimizer.load_state_dict(state_dict)
        return getattr(self.optimizer, "state", {})


class ZeroRedundancyState(OptimizerState):
    """torch's `ZeroRedundancyOptimizer`, whose own `state_dict` needs the whole state on one rank."""

    def __init__(self, optimizer: Any, parameters: NamedTensors) -> None:
        self._local: torch.optim.Optimizer = optimizer.optim
        owners = torch_internals.zero_owners
        owners(optimizer)  # if torch has renamed it, fail now and not at a resume
        super().__init__(optimizer, parameters, lambda parameter: owners(optimizer)[parameter] == optimizer.rank)

    def _state_dict(self) -> Any:
        return torch.optim.Optimizer.state_dict(self._unpartitioned())

    def _load_state_dict(self, state_dict: dict[str, Any]) -> Mapping[Any, Any]:
        whole = self._unpartitioned()
        whole.load_state_dict(state_dict)
        self._local.state, self.optimizer.param_groups = whole.state, whole.param_groups
        return whole.state

    def _unpartitioned(self) -> torch.optim.Optimizer:
        """Return a shallow copy of this rank's optimizer that lists all the parameters."""
        whole = object.__new__(type(self._local))
        vars(whole).update(vars(self._local), param_groups=self.optimizer.param_groups)
        return whole


def _loaded_beside(parameter: torch.Tensor | None, is_same_trial: bool, saved: Any) -> Any:
    """Read a leaf onto its parameter's device at once, since the host may have no room for all its ranks' state."""
    leaf = loaded_like(parameter, saved)
    if parameter is None or not (isinstance(saved, StoredTensor) and saved.ndim):  # torch keeps counts on the host
        return leaf
    is_offloaded = is_same_trial and saved.was_on_cpu
    return leaf if is_offloaded or shards.is_sharded(leaf) else leaf.to(parameter.device)


def exports_state_of(optimizer: torch.optim.Optimizer, inner: torch.optim.Optimizer) -> bool:
    """Return whether the optimizer's `state_dict` includes that of an optimizer inside it."""
    if not has_step_hooks(inner):
        return False
    calls: list[object] = []
    with inner.register_state_dict_pre_hook(calls.append):
        optimizer.state_dict()
    return bool(calls)


@contextlib.contextmanager
def _keeping_shared_objects(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Wrap `load_state_dict`, which replaces the groups and the state that inner optimizers may share."""
    groups, state = optimizer.param_groups, vars(optimizer).get("state")
    sharers = [each for each in with_inner_optimizers(optimizer) if vars(each).get("state", ()) is state]
    yield
    _keep_group_objects(groups, optimizer)
    if replaced := [each.state for each in sharers if each.state is not state]:
        for each in sharers:
            each.state = replaced[-1]


def _keep_group_objects(groups: list[dict[str, Any]], optimizer: torch.optim.Optimizer) -> None:
    """Put the loaded settings into the original groups, since the trial may hold a group or a learning rate tensor."""
    replacements = optimizer.param_groups
    for group, replacement in zip(groups, replacements, strict=True):
        for key, value in replacement.items():
            old = group.get(key)
            if isinstance(old, torch.Tensor) and isinstance(value, torch.Tensor) and old.shape == value.shape:
                old.detach().copy_(value)
            else:
                group[key] = value
    for holder in with_inner_optimizers(optimizer):
        if vars(holder).get("param_groups") is replacements:
            holder.param_groups = groups
