import abc
import enum
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from trial_api._backend import Distributed
from trial_api._errors import TrialError


class Reducer(enum.Enum):
    """How the values that `evaluate_batch` returns become one. `AVG` weighs all records alike."""

    AVG = 1
    SUM = 2
    MAX = 3
    MIN = 4


class MetricReducer(abc.ABC):
    """A metric that is no plain average. Add a method that feeds it, and call that from the trial."""

    @abc.abstractmethod
    def reset(self) -> None:
        """Forget what was fed. The runtime calls this before each training workload and each validation."""

    @abc.abstractmethod
    def per_slot_reduce(self) -> Any:
        """Return this rank's share of the result."""

    @abc.abstractmethod
    def cross_slot_reduce(self, per_slot_metrics: list[Any]) -> Any:
        """Combine every rank's share into one value if the reducer has a name, or else into a dict of metrics."""


class FunctionReducer(MetricReducer):
    """Collects values for a function that reduces them all at once."""

    def __init__(self, function: Callable[[list[Any]], Any]) -> None:
        self._function = function
        self.values: list[Any] = []

    def update(self, value: Any) -> None:
        self.values.append(value)

    def reset(self) -> None:
        self.values = []

    def per_slot_reduce(self) -> list[Any]:
        return self.values

    def cross_slot_reduce(self, per_slot_metrics: list[Any]) -> Any:
        gap = object()
        rounds = itertools.zip_longest(*per_slot_metrics, fillvalue=gap)
        return self._function([value for values in rounds for value in values if value is not gap])

    def state_dict(self) -> dict[str, Any]:
        return {"values": self.values}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.values = state_dict["values"]


@dataclass(frozen=True)
class WrappedReducer:
    reducer: MetricReducer
    name: str | None
    for_training: bool
    for_validation: bool

    def reduce(self, distributed: Distributed) -> dict[str, Any]:
        result = self.reducer.cross_slot_reduce(distributed.allgather(self.reducer.per_slot_reduce()))
        if self.name is None and isinstance(result, dict):
            return result
        if self.name is not None and not isinstance(result, dict):
            return {self.name: result}
        raise TrialError(
            f"A reducer wrapped with name={self.name!r} returned a {type(result).__name__}. "
            "Return one value from a reducer with a name, and a dict of metrics from one without."
        )


def merge_metrics(groups: Iterable[dict[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for group in groups:
        if clashes := merged.keys() & group.keys():
            raise TrialError(f"A reducer produces {sorted(clashes)}, which is already a metric. Rename one.")
        merged |= group
    return merged
