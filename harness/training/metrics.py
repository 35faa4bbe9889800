"""Turns what a trial returns for each batch into the numbers that are reported."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from harness.checkpoint.format import shards
from harness.ranks import Ranks
from trial_api import Reducer, TrialError

_PLAIN = {np.float32, float, int}
_REDUCTIONS: dict[Reducer, Callable[[Any], Any]] = {Reducer.SUM: np.sum, Reducer.MAX: np.max, Reducer.MIN: np.min}


def detach_metrics(metrics: Any, source: str) -> dict[str, Any]:
    """Cut a batch's metrics off from the graph and from later changes. They stay on the device, so nothing waits."""
    if not isinstance(metrics, (dict, Mapping)):  # the first is quicker to tell
        raise TrialError(f"{source} returned a {type(metrics).__name__}. Return a dict of metrics.")
    return {name: _detach(value) if isinstance(value, torch.Tensor) else value for name, value in metrics.items()}


def _detach(tensor: torch.Tensor) -> Any:
    if type(tensor) is torch.Tensor and tensor.is_cpu and tensor.dtype is torch.float32 and not tensor.ndim:
        return np.float32(tensor.item())  # what it would become anyway, for a tenth of the cost
    return shards.whole(tensor.detach()).clone()


def all_on_host(batches: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Move the batches' metrics to the host, with one transfer, and so one wait, for a GPU's scalars of each type."""
    places: dict[object, list[tuple[dict[str, Any], str]]] = {}
    for metrics in batches:
        for name, value in metrics.items():
            if isinstance(value, torch.Tensor) and value.is_cuda and not value.ndim:
                places.setdefault((value.device, value.dtype), []).append((metrics, name))
    for alike in places.values():
        for (metrics, name), value in zip(alike, torch.stack([each[name] for each, name in alike]).cpu(), strict=True):
            metrics[name] = value
    return [each if _PLAIN.issuperset(map(type, each.values())) else on_host(each) for each in batches]


def on_host(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _to_numpy(value) for name, value in metrics.items()}


def _to_numpy(value: Any) -> Any:
    if isinstance(value, list) and all(isinstance(item, torch.Tensor) for item in value):
        return [_to_numpy(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_floating_point() and value.element_size() < 4:
        value = value.cpu().float()
    return value.numpy(force=True)[()]


def _numbers(values: list[Any]) -> "np.ndarray[Any, Any] | None":
    """Return all the numbers in `values`, with arrays flattened, or None if there is anything else."""
    if set(map(type, values)) in ({np.float32}, {float}):
        return np.array(values)
    try:
        numbers = np.concatenate([np.ravel(value) for value in values if value is not None])
    except (ValueError, TypeError):
        return None
    return numbers if numbers.size and numbers.dtype.kind in "biuf" else None


def reportable(value: Any) -> Any:
    """Return `value` in JSON's types. What has no such form becomes None."""
    value = _to_numpy(value)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(name): reportable(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [reportable(item) for item in value]
    return value if isinstance(value, int | float | str) else None


def as_columns(batches: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Return each metric's values in JSON's types. An array may be large, so it becomes None."""
    names = dict.fromkeys(name for metrics in batches for name in metrics)
    columns = {str(name): [metrics.get(name) for metrics in batches] for name in names}
    return {name: _as_column(values) for name, values in columns.items()}


def _as_column(values: list[Any]) -> list[Any]:
    if set(map(type, values)) <= {np.float32, float}:
        return list(map(float, values))
    return [reportable(value) if np.isscalar(value) else None for value in values]


class TrainingMetrics:
    """Holds the batches since the last report. They are saved, so that a pause does not split a report."""

    def __init__(self) -> None:
        self._batches: list[dict[str, Any]] = []

    def add(self, result: Any) -> dict[str, Any]:
        metrics = {"loss": result} if isinstance(result, torch.Tensor) else result
        self._batches.append(detached := detach_metrics(metrics, "train_batch"))
        return detached

    def take(self, ranks: Ranks, averages_ranks: bool) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """Return the averages and each batch's values (the mean over the ranks, or rank 0's). This is a collective."""
        batches = all_on_host(self._batches)
        self._batches = []
        if ranks.size > 1:
            everywhere = ranks.allgather([_portable(metrics) for metrics in batches])
            batches = _mean_over_ranks(everywhere) if averages_ranks else everywhere[0]
        averages = {}
        for name in dict.fromkeys(name for metrics in batches for name in metrics):
            numbers = _numbers([metrics.get(name) for metrics in batches])
            averages[name] = None if numbers is None else np.mean(numbers)
        return averages, batches

    def state_dict(self) -> dict[str, Any]:
        return {"batches": [_portable(metrics) for metrics in all_on_host(self._batches)]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._batches = state["batches"]

    @staticmethod
    def inherit(states: Sequence[dict[str, Any]], averages_ranks: bool) -> dict[str, Any]:
        """Return any rank's state, given the states of another number of ranks."""
        return {"batches": _mean_over_ranks([state["batches"] for state in states])} if averages_ranks else states[0]


def _portable(metrics: dict[str, Any]) -> dict[str, Any]:
    """Put None for whatever can be neither saved nor sent to another rank. It would be reported as None anyway."""
    return {name: value if _can_pickle(value) else None for name, value in metrics.items()}


def _can_pickle(value: Any) -> bool:
    try:
        return isinstance(value, int | float | np.generic) or bool(pickle.dumps(value))
    except Exception:
        return False


def _mean_over_ranks(ranks: Sequence[list[dict[str, Any]]]) -> list[dict[str, Any]]:
    def mean(values: list[Any]) -> Any:
        numbers = _numbers(values) if len(values) > 1 else None
        if numbers is None:
            return next(iter(values), None)
        return np.mean(values, axis=0) if len(set(map(np.shape, values))) == 1 else numbers

    return [
        {
            name: mean([each[name] for each in batch if each.get(name) is not None])
            for metrics in batch
            for name in metrics
        }
        for batch in zip(*ranks, strict=True)
    ]


class BatchSize(NamedTuple):
    fetched: int | None  # the records that the loader collated into it
    length: int | None  # by its shape, or as the trial counts it


def records_in(sizes: Sequence[BatchSize]) -> list[int | None]:
    """Prefer the loader's count to a batch's first dimension, which may be time or colour.

    That dimension holds the records if it is the size of a full batch and never more than was fetched. Where it is
    less, `collate_fn` has dropped some.
    """
    both = [(fetched, length) for fetched, length in sizes if fetched is not None and length is not None]
    full = max((fetched for fetched, _ in both), default=0)
    holds_records = (full, full) in both and all(length <= fetched for fetched, length in both)
    return [
        length if fetched is None or (holds_records and length is not None) else fetched for fetched, length in sizes
    ]


def reduce_validation(
    batches: list[dict[str, Any]], sizes: list[BatchSize], reducers: Reducer | Mapping[str, Reducer], ranks: Ranks
) -> dict[str, Any]:
    """Reduce the batches in the loader's order, whichever rank had them. This is a collective."""
    if ranks.size > 1:
        everywhere = ranks.allgather(([_portable(metrics) for metrics in batches], sizes))
        batches, sizes = (_interleave(shares) for shares in zip(*everywhere, strict=True))
    if not batches:
        raise TrialError("The validation loader yields no batch. Check its dataset, batch size and drop_last.")
    names = batches[0].keys()
    for index, metrics in enumerate(batches):
        if metrics.keys() != names:
            raise TrialError(
                f"evaluate_batch returned {list(names)} for batch 0 and {list(metrics)} for batch {index}. "
                "Return the same metrics for every batch."
            )
    by_name = reducers if isinstance(reducers, Mapping) else dict.fromkeys(names, reducers)
    if by_name.keys() != names or not all(isinstance(reducer, Reducer) for reducer in by_name.values()):
        raise TrialError(
            f"evaluation_reducer returned {reducers!r}. "
            f"Return one Reducer, or a dict with one for each of {list(names)}."
        )
    records = records_in(sizes)
    reduced: dict[str, Any] = {}
    for name in names:
        values = [metrics[name] for metrics in batches]
        if (numbers := _numbers(values)) is None:
            reduced[name] = None
        elif by_name[name] is Reducer.AVG:
            reduced[name] = _mean_over_records(values, numbers, records)
        else:
            reduced[name] = _REDUCTIONS[by_name[name]](numbers)
    return reduced


def _interleave(shares: Sequence[list[Any]]) -> list[Any]:
    return [share[index] for index in range(max(map(len, shares))) for share in shares if index < len(share)]


def _mean_over_records(values: list[Any], numbers: "np.ndarray[Any, Any]", sizes: list[int | None]) -> Any:
    """Weigh each batch's value by its records. Arrays that vary in size have a value for each record already."""
    lengths = {np.size(value) for value in values if value is not None}
    if len(lengths) > 1 or len(values) == 1 or len(values) != len(sizes):  # a hook may have dropped some
        return np.mean(numbers)
    weights = [size for value, size in zip(values, sizes, strict=True) if value is not None]
    if None in weights:
        raise TrialError(
            "Cannot count the records in a validation batch, so its metrics cannot be averaged. "
            "Define get_batch_length(batch) on the trial."
        )
    if len(set(weights)) == 1:
        return np.mean(numbers)
    repeated = np.repeat(np.array(weights), lengths.pop())
    return np.average(numbers[repeated > 0], weights=repeated[repeated > 0])
