"""The settings of all of a trial's optimizers, schedulers and other restored objects, as the trial built them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from harness.checkpoint.parts.optimizers import inner_optimizers
from harness.runtime.live_trial import LiveTrial
from harness.runtime.settings.records import Change
from harness.runtime.settings.schedules import ScheduledOptimizer
from trial_api import LRScheduler

SETTINGS = "settings"  # the name of its part of the state


class TrialSettings:
    """It has to be made before anything is restored or trained."""

    def __init__(self, live: LiveTrial) -> None:
        self._run = run = live.run
        self._holders: dict[str, Any] = {f"callbacks/{name}": each for name, each in live.callbacks.by_name.items()}
        self._holders |= {f"objects/{name}": each for name, each in run.objects.items()}
        self._holders["scaler"] = run.precision.scaler
        self._attributes = {name: _numbers_of(holder) for name, holder in self._holders.items()}
        schedulers, shared = self._find_schedulers(), [live.trial, live.context, *run.models, *run.optimizers]
        self._optimizers = []
        for name, optimizer in self._find_optimizers().items():
            own = {key: each for key, each in schedulers.items() if _drives(each, optimizer)}
            schedulers = {key: each for key, each in schedulers.items() if key not in own}
            self._optimizers.append(ScheduledOptimizer(name, optimizer, own, shared))

    def _find_optimizers(self) -> dict[str, Any]:
        found: dict[str, Any] = {f"optimizers/{index}": each for index, each in enumerate(self._run.optimizers)}
        for index, optimizer in enumerate(self._run.optimizers):
            for name, inner in inner_optimizers(optimizer).items():
                if not any(inner.param_groups is each.param_groups for each in found.values()):
                    found[f"inner_optimizers/{index}/{name}"] = inner
        return found

    def _find_schedulers(self) -> dict[str, Any]:
        """Return the wrapped schedulers, and those that are saved through `wrap_state` or inside a callback."""
        found = {f"lr_schedulers/{index}": each._scheduler for index, each in enumerate(self._run.lr_schedulers)}
        for name, holder in self._holders.items():
            attributes = {f"{name}/{key}": value for key, value in getattr(holder, "__dict__", {}).items()}
            for key, each in ({name: holder} | attributes).items():
                is_new = not any(each is known for known in found.values())
                if is_new and isinstance(each, torch.optim.lr_scheduler.LRScheduler):
                    found[key] = each
        return found

    def state_dict(self) -> dict[str, Any]:
        return {each.name: each.state_dict() for each in self._optimizers}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Do nothing, since `reconcile` needs the record only once every other part has been restored."""

    def start_afresh(self, hyperparameters: Sequence[Change]) -> Iterator[str]:
        """Give a warm start the trial's own settings, and yield lines for the log."""
        for optimizer in self._optimizers:
            optimizer.start_afresh()
        yield from self._follow(hyperparameters)

    def reconcile(
        self, record: Mapping[str, Any] | None, hyperparameters: Sequence[Change], is_unchanged: bool
    ) -> Iterator[str]:
        """Give the restored state what the trial now builds differently, and yield lines for the log.

        `is_unchanged` says that the code, the hyperparameters and the lengths are those that saved it.
        """
        for optimizer in self._optimizers:
            if record is not None and optimizer.name in record:
                built_before = optimizer.take_over(record[optimizer.name])
                if is_unchanged and self._run.initial_batch_was_read:  # then each resume may build it differently
                    continue
            elif is_unchanged:
                continue
            else:
                built_before, overruled = optimizer.infer(hyperparameters)
                for name, saved, built in overruled:
                    yield (
                        f"{name} keeps its saved {saved}, which overrules the trial's {built}: the checkpoint does "
                        "not tell how it was built. For the trial's own settings, use --warm-start."
                    )
            yield from optimizer.reconcile(built_before, self._steps_by_runtime, may_differ=not is_unchanged)
        yield from self._follow(hyperparameters)

    def _steps_by_runtime(self, name: str) -> int | None:
        """Return how often the runtime has stepped that scheduler, or None if the trial steps it."""
        run, step = self._run, self._run.aggregation_frequency
        for index, wrapper in enumerate(run.lr_schedulers):
            if name == f"lr_schedulers/{index}" and wrapper._step_mode is not LRScheduler.StepMode.MANUAL_STEP:
                batches = range(step - 1, run.initial_batch, step)
                return sum(wrapper._steps_due(batch, step, run.epoch_length) for batch in batches)
        return None

    def _follow(self, hyperparameters: Sequence[Change]) -> Iterator[str]:
        """Undo the restore of an attribute that holds a changed hyperparameter, such as the decay of an average."""
        for label, holder in self._holders.items():
            restored = _numbers_of(holder)
            for attribute, built in self._attributes[label].items():
                for name, before, now in hyperparameters:
                    # A counter may meet a whole number by chance, so there the names have to agree as well.
                    is_telling = isinstance(built, float) or attribute.strip("_") in name
                    if is_telling and (restored.get(attribute), built) == (before, now):
                        setattr(holder, attribute, built)
                        yield f"{label}/{attribute} was {before} and is now {now}."
                        break


def _numbers_of(holder: object) -> dict[str, float]:
    return {name: value for name, value in getattr(holder, "__dict__", {}).items() if isinstance(value, int | float)}


def _drives(scheduler: Any, optimizer: Any) -> bool:
    """Return whether it sets that optimizer's rates. One that names no optimizer is taken to drive the first."""
    driven = getattr(getattr(scheduler, "optimizer", optimizer), "param_groups", None)
    return driven is optimizer.param_groups
