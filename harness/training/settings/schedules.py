"""An optimizer's settings and its schedulers, which are reset and replayed together."""

import contextlib
import copy
import heapq
import inspect
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from harness.checkpoint.errors import CheckpointError
from harness.checkpoint.state.optimizers import SCHEDULER_KEYS
from harness.training.settings.records import Change, changes, group_record, inferred_record, merged, plain
from trial_api._runtime import has_state_dict

_StepCounter = Callable[[str], int | None]
# torch's optimizers make these slots at their first step, and only if the setting is on by then.
_SLOT_OF_SETTING = {
    "amsgrad": ("max_exp_avg_sq", "exp_avg_sq"),
    "centered": ("grad_avg", "square_avg"),
    "momentum": ("momentum_buffer", "square_avg"),
}


@dataclass(frozen=True)
class _State:
    groups: list[dict[str, Any]]
    schedulers: dict[str, Any]


class ScheduledOptimizer:
    """An optimizer with the schedulers that drive it. It remembers how the trial built them."""

    def __init__(self, name: str, optimizer: Any, schedulers: Mapping[str, Any], shared: Sequence[object]) -> None:
        """Record how they are built. A copy of a scheduler's state keeps pointing to the live objects in `shared`."""
        self.name = name
        self.schedulers = schedulers
        self._optimizer = optimizer
        self._shared = [*shared, optimizer]
        self._fresh = self._capture()
        self._built = self._record_of(self._fresh)
        # A group's rate is a multiple of its base. That is the built rate, unless a saved one has overruled it.
        self._base_rates = [group.get("lr") for group in self._built["groups"]]

    def state_dict(self) -> dict[str, Any]:
        return {"built": self._built | {"first_rates": _rates(self._fresh)}, "base_rates": self._base_rates}

    def start_afresh(self) -> None:
        """Put the schedulers back at their beginning, whichever object's state has moved them."""
        self._load(self._fresh)
        self._add_missing_slots()

    def load_record(self, record: Mapping[str, Any]) -> Any:
        """Keep the base rates of a checkpoint's record, and return how its trial was built."""
        self._base_rates[: len(record["base_rates"])] = record["base_rates"]
        return record["built"]

    def infer(self, hyperparameters: Sequence[Change]) -> tuple[Any, list[Change]]:
        """Return how the saver built the restored state, and the trial's settings that its saved values overrule."""
        state = self._capture()
        saved = self._record_of(state)
        built_before, overruled = inferred_record(saved, self._built, hyperparameters), []
        built_before["groups"] = []
        for index, (group, now) in enumerate(zip(saved["groups"], self._built["groups"], strict=False)):
            before = inferred_record(group, now, hyperparameters)
            if "initial_lr" in state.groups[index]:  # where a scheduler has noted the rate that it began with
                before["lr"] = group["lr"]
            self._base_rates[index] = group.get("lr")
            built_before["groups"].append(before)
            cycled = ("momentum", "betas") if "max_momentum" in group else ()
            overruled += [
                Change(f"{self.name} (group {index}) {key}", *values)
                for key, *values in changes(group, now)
                if key not in cycled and before.get(key) == now.get(key)
            ]
        return built_before, overruled

    def reconcile(self, built_before: Any, steps_by_runtime: _StepCounter, may_differ: bool) -> Iterator[str]:
        """Give the restored state the settings that the trial now builds differently, and yield a line for each.

        `may_differ` says that a scheduler's function may be another, which no record can tell.
        """
        saved, schedule_has_changed = self._capture(), False
        for index, pair in enumerate(zip(built_before["groups"], self._built["groups"], strict=False)):
            for key, before, now in changes(*pair):
                schedule_has_changed |= key == "lr" or key in SCHEDULER_KEYS
                yield f"{self.name} (group {index}) {key} was {before} and is now {now}."
        for name, before, now in changes(built_before["schedulers"], self._built["schedulers"]):
            schedule_has_changed = True
            yield f"{name} was {before} and is now {now}."
        steps = self._steps_taken(saved, steps_by_runtime) if schedule_has_changed or may_differ else None
        factors = self._factors_by_training(saved, built_before, steps) if schedule_has_changed else None
        if any(changes(built_before, self._built)):
            self._merge(saved, built_before)
        only_counts_steps = steps is not None and steps.keys() == self.schedulers.keys()
        if steps and schedule_has_changed and (factors or only_counts_steps):
            self._replay(steps, factors or ())
        elif steps and only_counts_steps and _holds_a_function(list(self.schedulers.values())):
            self._replay_if_it_differs(steps)
        if (rates := _rates(self._capture())) != _rates(saved):
            yield f"The learning rate of {self.name} goes from {_rates(saved)} to {rates}."

    def _merge(self, saved: _State, built_before: Any) -> None:
        groups = [dict(group) for group in saved.groups]  # training may have added some that were never built
        built = zip(groups, built_before["groups"], self._fresh.groups, strict=False)
        for index, (group, before, fresh) in enumerate(built):
            now = self._built["groups"][index]
            rate = now.get("lr")
            group |= merged(group, fresh, before, now | {"lr": before.get("lr")})
            if before.get("lr", rate) != rate:
                group["lr"] = _rescaled(plain(group["lr"]), self._base_rates[index], rate)
                if "initial_lr" in group:
                    group["initial_lr"] = rate
                self._base_rates[index] = rate
        schedulers = dict(saved.schedulers)
        for name in schedulers.keys() & built_before["schedulers"].keys():
            records = built_before["schedulers"][name], self._built["schedulers"][name]
            schedulers[name] = merged(schedulers[name], self._fresh.schedulers[name], *records)
            if "_last_lr" in schedulers[name] and _rates(saved) != [plain(group.get("lr")) for group in groups]:
                schedulers[name] = schedulers[name] | {"_last_lr": [group["lr"] for group in groups]}
        self._load(_State(groups, schedulers))
        self._add_missing_slots()

    def _steps_taken(self, saved: _State, steps_by_runtime: _StepCounter) -> dict[str, int] | None:
        """Return how often each scheduler has stepped, or None if that is not known.

        One that needs an argument, as ReduceLROnPlateau needs its metric, cannot be replayed and is left out.
        """
        steps = {}
        for name, scheduler in self.schedulers.items():
            first, last = (state.schedulers[name].get("last_epoch") for state in (self._fresh, saved))
            has_counted = isinstance(first, int) and isinstance(last, int)
            if _needs_an_argument(scheduler.step):
                continue
            count = last - first + self._steps_handed_on(name, saved) if has_counted else steps_by_runtime(name)
            if count is None:
                return None
            steps[name] = count
        # The user's code may step several by turns or one after the other. A function leaves no record to tell by.
        has_an_order = len(steps) < 2 or None not in map(steps_by_runtime, steps)
        if not has_an_order and _holds_a_function(list(self.schedulers.values())):
            return None
        return steps if len(saved.groups) == len(self._fresh.groups) else None

    def _steps_handed_on(self, name: str, saved: _State) -> int:
        """Return the steps that a warm-up has not counted itself, since it has handed them to a scheduler inside it."""
        first, last = (_inner_steps(state.schedulers[name]) for state in (self._fresh, saved))
        if last == first:
            return 0
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(ValueError):  # It may be at its end.
            self.schedulers[name].step()
        has_stopped = self.schedulers[name].state_dict()["last_epoch"] == saved.schedulers[name]["last_epoch"]
        self._load(saved)
        return last - first if has_stopped else 0

    def _factors_by_training(self, saved: _State, built_before: Any, steps: Mapping[str, int] | None) -> list[float]:
        """Return each saved rate over what the saver's schedule alone gives, or nothing if that cannot be replayed.

        The factor is the work of a plateau scheduler, or of the trial's own code.
        """
        is_the_same_kind = self.schedulers.keys() == built_before["schedulers"].keys()
        was_overruled = self._base_rates != [group.get("lr") for group in built_before["groups"]]
        holds_a_function = _holds_a_function(list(self.schedulers.values()))  # the saver's may have differed
        if not (steps and is_the_same_kind and "first_rates" in built_before) or was_overruled or holds_a_function:
            return []
        records = built_before["schedulers"], self._built["schedulers"]
        still_old = {each.name for each in changes(plain(saved.schedulers), records[1])}
        if any(each.name not in still_old for each in changes(*records)):
            return []  # A scheduler that is saved as a plain variable has its new settings already.
        if any(_inner_steps(state) > 0 for state in saved.schedulers.values()):
            return []  # A scheduler that is held as an object cannot be taken back to how the saver built it.
        groups = [group | {"lr": rate} for group, rate in zip(saved.groups, built_before["first_rates"], strict=False)]
        self._load(_State(groups, merged(self._fresh.schedulers, saved.schedulers, *records)))
        self._step(steps)
        replayed = _rates(self._capture())
        self._load(saved)
        # A hook may have put the new rate into the checkpoint already.
        rates = zip(_rates(saved), replayed, self._built["groups"], strict=True)
        return [1 if rate == built.get("lr") else _ratio(rate, alone) for rate, alone, built in rates]

    def _replay(self, steps: Mapping[str, int], factors: Sequence[float] = ()) -> None:
        """Step the schedulers as they are built now from their beginning, since most work from the previous rate."""
        kept = self._capture()
        self._load(_State(self._fresh.groups, kept.schedulers | {name: self._fresh.schedulers[name] for name in steps}))
        self._step(steps)
        for group, fresh, earlier in zip(self._optimizer.param_groups, self._fresh.groups, kept.groups, strict=True):
            undriven = {key for key in fresh.keys() - {"lr", "initial_lr"} if plain(group[key]) == plain(fresh[key])}
            _set_settings(group, {key: value for key, value in earlier.items() if key in undriven})
        for group, factor in zip(self._optimizer.param_groups, factors, strict=False):
            if factor != 1:
                _set_settings(group, {"lr": plain(group["lr"]) * factor})

    def _step(self, steps: Mapping[str, int]) -> None:
        # Each scheduler's steps are spread evenly over the run, so that those by batch and by epoch keep their order.
        times = [_step_times(name, count) for name, count in steps.items()]
        with warnings.catch_warnings(action="ignore"):  # torch warns of steps without the optimizer's
            for _, name in heapq.merge(*times):
                try:
                    self.schedulers[name].step()
                except (ValueError, LookupError, ArithmeticError) as error:
                    raise CheckpointError(
                        f"{name} as it is built now does not reach its saved step {steps[name]}: {error}. "
                        "Make its schedule that long, or start it afresh with --warm-start."
                    ) from None

    def _replay_if_it_differs(self, steps: Mapping[str, int]) -> None:
        kept = self._capture()
        self._replay(steps)
        for name, state in self._capture().schedulers.items():
            pairs = zip(state.get("_last_lr", ()), kept.schedulers[name].get("_last_lr", ()), strict=False)
            if not all(math.isclose(replayed, saved, rel_tol=1e-12) for replayed, saved in pairs):
                return
        self._load(kept)

    def _add_missing_slots(self) -> None:
        state = getattr(self._optimizer, "state", {})
        for group in self._optimizer.param_groups:
            needed = [slots for setting, slots in _SLOT_OF_SETTING.items() if group.get(setting)]
            for parameter, (slot, like) in itertools.product(group["params"], needed):
                if like in state.get(parameter, ()) and slot not in state[parameter]:
                    state[parameter][slot] = torch.zeros_like(state[parameter][like])

    def _copy(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Copy a scheduler's state, except for the data and the handles that a hand-written one may hold."""
        copied, memo = dict(state), {id(thing): thing for thing in self._shared}
        for key, value in state.items():
            if not isinstance(value, DataLoader | Dataset):
                with contextlib.suppress(TypeError):
                    copied[key] = copy.deepcopy(value, memo)
        return copied

    def _capture(self) -> _State:
        groups = [
            {key: value.clone() if isinstance(value, torch.Tensor) else value for key, value in group.items()}
            for group in self._optimizer.param_groups
        ]
        for group in groups:
            del group["params"]
        return _State(groups, {name: self._copy(each.state_dict()) for name, each in self.schedulers.items()})

    def _load(self, state: _State) -> None:
        for name, scheduler in self.schedulers.items():
            scheduler.load_state_dict(self._copy(state.schedulers[name]))
        for group, settings in zip(self._optimizer.param_groups, state.groups, strict=False):
            _set_settings(group, settings)

    @staticmethod
    def _record_of(state: _State) -> dict[str, Any]:
        return {"groups": list(map(group_record, state.groups)), "schedulers": plain(state.schedulers)}


def is_a_scheduler(thing: Any, optimizers: Sequence[Any]) -> bool:
    """Return whether it is a scheduler. A hand-written one holds an optimizer and steps, but saves no tensors."""
    if isinstance(thing, torch.optim.lr_scheduler.LRScheduler):
        return True
    steps = has_state_dict(thing) and callable(getattr(thing, "step", None)) and not hasattr(thing, "param_groups")
    if not (steps and any(getattr(thing, "optimizer", None) is each for each in optimizers)):
        return False
    state = thing.state_dict()
    return isinstance(state, Mapping) and not any(isinstance(each, torch.Tensor | Mapping) for each in state.values())


def with_their_schedulers(
    optimizers: Mapping[str, Any], schedulers: Mapping[str, Any], shared: Sequence[object]
) -> list[ScheduledOptimizer]:
    scheduled = []
    for name, optimizer in optimizers.items():
        own = {key: each for key, each in schedulers.items() if _drives(each, optimizer)}
        schedulers = {key: each for key, each in schedulers.items() if key not in own}
        scheduled.append(ScheduledOptimizer(name, optimizer, own, shared))
    return scheduled


def _drives(scheduler: Any, optimizer: Any) -> bool:
    """Return whether the scheduler sets this optimizer's rates. One that names no optimizer drives the first."""
    driven = getattr(getattr(scheduler, "optimizer", optimizer), "param_groups", None)
    return driven is optimizer.param_groups


def _inner_steps(state: Mapping[str, Any]) -> int:
    return sum(each.last_epoch for each in state.values() if isinstance(each, torch.optim.lr_scheduler.LRScheduler))


def _step_times(name: str, count: int) -> Iterator[tuple[float, str]]:
    return ((step / count, name) for step in range(1, count + 1))


def _set_settings(group: dict[str, Any], settings: Mapping[str, Any]) -> None:
    for key, value in settings.items():
        if isinstance(held := group.get(key), torch.Tensor) and held.ndim == 0:  # a compiled step may hold it
            held.detach().fill_(value)
        else:
            group[key] = value


def _rescaled(rate: Any, base_before: Any, base: Any) -> Any:
    """Keep the factor that training has applied to the rate. A hook may have set the new rate already."""
    if rate in (base_before, base) or not all(isinstance(each, int | float) and each for each in (base_before, base)):
        return base
    return base * (rate / base_before)


def _ratio(saved: Any, replayed: Any) -> float:
    """Return the saved rate over the replayed one, or 1 if they agree or the schedule has reached 0."""
    are_numbers = all(isinstance(each, int | float) and each for each in (saved, replayed))
    return saved / replayed if are_numbers and not math.isclose(saved, replayed, rel_tol=1e-6) else 1


def _rates(state: _State) -> list[Any]:
    return [plain(group.get("lr")) for group in state.groups]


def _needs_an_argument(step: Any) -> bool:
    try:
        inspect.signature(step).bind()
    except TypeError:
        return True
    return False


def _holds_a_function(value: Any) -> bool:
    if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
        value = [item for item in vars(value).values() if not inspect.ismethod(item)]
    return any(map(_holds_a_function, value)) if isinstance(value, list | tuple) else callable(value)
