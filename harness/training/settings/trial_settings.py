"""The settings of all of a trial's optimizers, schedulers and other restored objects, as the trial built them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from harness.training.live_trial import LiveTrial
from harness.training.settings.constants import Constants
from harness.training.settings.records import Change
from harness.training.settings.schedules import is_a_scheduler, with_their_schedulers
from trial_api import LRScheduler
from trial_api._runtime import inner_optimizers

SETTINGS = "settings"  # the name of its part of the state
_CONSTANTS = "constants"


class TrialSettings:
    """Remembers how a trial built its settings. It has to be made before anything is restored or trained."""

    def __init__(self, live: LiveTrial) -> None:
        self._run = run = live.run
        self._holders: dict[str, Any] = {f"callbacks/{name}": each for name, each in live.callbacks.by_name.items()}
        self._holders |= {f"objects/{name}": each for name, each in run.objects.items()}
        self._holders["scaler"] = run.precision.scaler
        self._constants = Constants(self._holders, run.models)
        schedulers, shared = self._find_schedulers(), [live.trial, live.context, *run.models, *run.optimizers]
        self._optimizers = with_their_schedulers(self._find_optimizers(), schedulers, shared)

    def _find_optimizers(self) -> dict[str, Any]:
        found: dict[str, Any] = {f"optimizers/{index}": each for index, each in enumerate(self._run.optimizers)}
        for index, optimizer in enumerate(self._run.optimizers):
            for name, inner in inner_optimizers(optimizer).items():
                known = {id(group) for each in found.values() for group in each.param_groups}
                if not known.issuperset(map(id, inner.param_groups)):
                    found[f"inner_optimizers/{index}/{name}"] = inner
        return found

    def _find_schedulers(self) -> dict[str, Any]:
        """Return the wrapped schedulers, and those that are saved through `wrap_state` or inside a callback."""
        found = {f"lr_schedulers/{index}": each._scheduler for index, each in enumerate(self._run.lr_schedulers)}
        for name, holder in self._holders.items():
            attributes = {f"{name}/{key}": value for key, value in getattr(holder, "__dict__", {}).items()}
            for key, each in ({name: holder} | attributes).items():
                is_new = not any(each is known for known in found.values())
                if is_new and is_a_scheduler(each, self._run.optimizers):
                    found[key] = each
        return found

    def state_dict(self) -> dict[str, Any]:
        return {each.name: each.state_dict() for each in self._optimizers} | {_CONSTANTS: self._constants.record}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Do nothing, since `reconcile` needs the record only once every other part has been restored."""

    def start_afresh(self, record: Mapping[str, Any] | None, hyperparameters: Sequence[Change]) -> Iterator[str]:
        """Give a warm start the trial's own settings, and yield lines for the log."""
        for optimizer in self._optimizers:
            optimizer.start_afresh()
        yield from self._constants.reconcile((record or {}).get(_CONSTANTS, {}), hyperparameters)

    def reconcile(
        self, record: Mapping[str, Any] | None, hyperparameters: Sequence[Change], is_unchanged: bool
    ) -> Iterator[str]:
        """Give the restored state what the trial now builds differently, and yield lines for the log.

        `is_unchanged` says that the code, the hyperparameters and the lengths are those that saved it.
        """
        for optimizer in self._optimizers:
            if record is not None and optimizer.name in record:
                built_before = optimizer.load_record(record[optimizer.name])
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
        if not is_unchanged:
            yield from self._constants.reconcile((record or {}).get(_CONSTANTS, {}), hyperparameters)

    def _steps_by_runtime(self, name: str) -> int | None:
        """Return how often the runtime has stepped that scheduler, or None if the trial steps it."""
        run, step = self._run, self._run.aggregation_frequency
        for index, wrapper in enumerate(run.lr_schedulers):
            if name == f"lr_schedulers/{index}" and wrapper._step_mode is not LRScheduler.StepMode.MANUAL_STEP:
                batches = range(step - 1, run.initial_batch, step)
                return sum(wrapper._steps_due(batch, step, run.epochs) for batch in batches)
        return None
