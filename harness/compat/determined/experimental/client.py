"""Determined's Python client, on this user's home."""

import functools
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import harness.client
from harness.config.loading import yaml_values
from harness.errors import InputError
from harness.service.submit.from_python import create_from

from .. import _absent
from ._checkpoint import Checkpoint
from ._enums import (
    CheckpointSortBy,
    CheckpointState,
    DownloadMode,
    ExperimentSortBy,
    ExperimentState,
    OrderBy,
    TrialSortBy,
    TrialState,
)
from ._experiment import Experiment
from ._trial import Trial, TrialMetrics

__all__ = [
    "Checkpoint",
    "CheckpointOrderBy",
    "CheckpointSortBy",
    "CheckpointState",
    "Determined",
    "DownloadMode",
    "Experiment",
    "ExperimentOrderBy",
    "ExperimentSortBy",
    "ExperimentState",
    "OrderBy",
    "TrainingMetrics",
    "Trial",
    "TrialMetrics",
    "TrialOrderBy",
    "TrialSortBy",
    "TrialState",
    "ValidationMetrics",
    "create_experiment",
    "get_checkpoint",
    "get_experiment",
    "get_trial",
    "iter_trials_metrics",
    "list_experiments",
    "login",
    "logout",
    "stream_trials_metrics",
    "stream_trials_training_metrics",
    "stream_trials_validation_metrics",
]
__getattr__ = _absent.in_module(__name__)

_PathLike = str | os.PathLike[str]
_COLUMNS = {ExperimentSortBy.START_TIME: "created_at", ExperimentSortBy.END_TIME: "ended_at"}
CheckpointOrderBy = ExperimentOrderBy = TrialOrderBy = OrderBy
TrainingMetrics = ValidationMetrics = TrialMetrics


def login(*args: Any, **kwargs: Any) -> None:
    """There is no master, so there is nothing to log in to."""


logout = login


def create_experiment(
    config: _PathLike | Mapping[str, Any],
    model_dir: _PathLike | None = None,
    includes: Iterable[_PathLike] | None = None,
    project_id: int | None = None,
    template: str | None = None,
) -> Experiment:
    if template is not None:
        raise InputError(f"There are no templates, so {template} cannot be applied. Put its keys in the config.")
    if isinstance(config, str) and "\n" in config:
        config = yaml_values(config)
    return Experiment(create_from(config, model_dir, includes=includes or ()))


def get_experiment(experiment_id: int) -> Experiment:
    return Experiment(int(experiment_id))


def get_trial(trial_id: int) -> Trial:
    return Trial(int(trial_id))


def get_checkpoint(uuid: str) -> Checkpoint:
    return Checkpoint(uuid)


def list_experiments(
    sort_by: Any = None,
    order_by: OrderBy | None = None,
    experiment_ids: Collection[int] | None = None,
    labels: Collection[str] | None = None,
    users: Collection[str] | None = None,
    states: Collection[Any] | None = None,
    name: str | None = None,
    project_id: int | None = None,
) -> list[Experiment]:
    found = [
        Experiment(each.id) for each in harness.client.list_experiments() if each.id in (experiment_ids or [each.id])
    ]
    found = [
        each for each in found if each.labels >= set(labels or ()) and (name or "").lower() in (each.name or "").lower()
    ]
    is_active = {ExperimentState.QUEUED: ExperimentState.ACTIVE, ExperimentState.RUNNING: ExperimentState.ACTIVE}
    found = [each for each in found if not states or {each.state, is_active.get(each.state)} & set(states)]
    column = _COLUMNS.get(sort_by, sort_by.name.lower() if sort_by else "id")

    def key(experiment: Experiment) -> tuple[bool, Any]:
        return (value := experiment._summary.get(column)) is None, 0 if value is None else value

    return sorted(found, key=key, reverse=order_by is OrderBy.DESCENDING)


def iter_trials_metrics(trial_ids: Iterable[int], group: str) -> Iterator[TrialMetrics]:
    return (report for trial_id in trial_ids for report in Trial(trial_id).iter_metrics(group))


stream_trials_metrics = iter_trials_metrics
stream_trials_training_metrics = functools.partial(iter_trials_metrics, group="training")
stream_trials_validation_metrics = functools.partial(iter_trials_metrics, group="validation")


class Determined:
    """This module's functions, as methods."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        login(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in __all__ and name.islower():
            return globals()[name]
        raise _absent.error_for(f"{__name__}.Determined", name)
