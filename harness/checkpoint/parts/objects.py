"""Schedulers, callbacks, scalers, reducers, and whatever else a trial wraps."""

import inspect
from collections.abc import Mapping
from typing import Any

from harness.checkpoint.deferred import References, leaves
from harness.checkpoint.encoding import Encoder
from harness.checkpoint.errors import CheckpointError
from harness.checkpoint.parts.base import Apply, Part
from harness.checkpoint.report import Fault, Mismatch, RestoreReport
from trial_api._stateful import get_state, set_state

_HORIZONS = {"T_max", "T_0", "total_steps", "total_iters", "t_initial"}  # often derived from max_length


class ObjectState(Part):
    def __init__(self, thing: Any, per_rank: bool = False, is_bookkeeping: bool = False) -> None:
        self._thing = thing
        self.per_rank = per_rank
        self.is_bookkeeping = is_bookkeeping

    def capture(self) -> Any:
        return get_state(self._thing)

    def match(self, name: str, saved: Any, report: RestoreReport) -> Apply:
        return lambda: set_state(self._thing, saved)


class ScalerState(ObjectState):
    def match(self, name: str, saved: Any, report: RestoreReport) -> Apply:
        # A disabled scaler has an empty state, and an enabled one refuses to load that.
        if bool(saved) != bool(self.capture()):
            report.restored.remove(name)
            (report.unused if saved else report.missing).append(name)
            return lambda: None
        return super().match(name, saved, report)


class SchedulerState(ObjectState):
    def match(self, name: str, saved: Any, report: RestoreReport) -> Apply:
        live = self.capture()
        only_saved, only_live = _settings(saved) - live.keys(), _settings(live) - saved.keys()
        if only_saved and only_live:  # torch would take any scheduler's state, and go wrong quietly
            cause = "the scheduler is of another kind. Build the one that saved it, or use --weights-only."
            shown = ", ".join(sorted(only_saved)), ", ".join(sorted(only_live))
            report.mismatches.append(Mismatch(Fault.DIFFERENT, name, *shown, cause))
        built = dict(leaves(live))
        for path, value in leaves(saved):
            if path.rpartition("/")[2] in _HORIZONS and built.get(path, value) != value:
                report.adapted.append(
                    f"{name} keeps its saved {path} of {value}, although the trial now builds it with {built[path]}."
                )
        return super().match(name, saved, report)


def _settings(scheduler: Mapping[str, Any]) -> set[str]:
    return {key for key in scheduler if not str(key).startswith("_") and key != "verbose"}


class AttributeState(Part):
    """An object without a `state_dict`, saved by its attributes: a reducer in mid-workload."""

    per_rank = is_bookkeeping = True

    def __init__(self, thing: Any, references: References) -> None:
        self._thing = thing
        self._references = references

    def capture(self) -> dict[str, Any]:
        attributes = {key: value for key, value in vars(self._thing).items() if not inspect.isroutine(value)}
        saved = {key: value for key, value in attributes.items() if self._can_save(value)}
        return {"attributes": saved, "left_out": sorted(attributes.keys() - saved.keys())}

    def _can_save(self, value: Any) -> bool:
        try:
            Encoder(self._references).encode(value, "")
        except CheckpointError:
            return False
        return True

    def match(self, name: str, saved: Any, report: RestoreReport) -> Apply:
        if saved["left_out"]:
            report.adapted.append(
                f"{type(self._thing).__name__} has attributes that could not be saved and start afresh: "
                f"{', '.join(saved['left_out'])}. Give it state_dict and load_state_dict to choose what is saved."
            )
        return lambda: vars(self._thing).update(saved["attributes"])
