"""Experiments from Python: what the `harness experiment` commands do, in the same home.

Every object reads the home when it is asked, so none goes stale. Faults are raised as `harness.HarnessError`.
"""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.records import BUSY
from harness.service import control, deleting
from harness.service.connection import command, connected, query
from harness.service.downloads import copy_out
from harness.service.forking import create as forking
from harness.service.queries import checkpoints, experiments, metrics, trials, usage
from harness.service.queries.comparing import diff
from harness.service.queries.logs.reader import LogReader
from harness.service.queries.views import CheckpointView
from harness.service.shipping import evaluation, exporting
from harness.service.submit.from_python import create_from

__all__ = [
    "Checkpoint",
    "Experiment",
    "Metrics",
    "Trial",
    "average_checkpoints",
    "create_experiment",
    "evaluate",
    "export_checkpoint",
    "get_experiment",
    "get_trial",
    "list_experiments",
]

_PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Metrics:
    """One report."""

    trial_id: int
    group: str
    batches: int
    metrics: dict[str, Any]
    time: float | None = field(default=None, compare=False)  # in seconds since the epoch


@dataclass(frozen=True)
class Checkpoint:
    uuid: str
    trial_id: int
    batches: int
    validation_metrics: dict[str, Any] | None
    path: str  # or URL, for as long as retention keeps it

    def __fspath__(self) -> str:
        return self.path

    def download(self, path: _PathLike | None = None) -> Path:
        """Copy it to the folder `path`, by default `checkpoints/UUID`, which `harness.load_trial` takes."""
        return command(copy_out, self.uuid, Path("checkpoints", self.uuid) if path is None else Path(path))

    def evaluate(self, split: str = "validation", *, overrides: Sequence[str] = ()) -> dict[str, Any]:
        """Return its metrics on that data, under its own trial's config and code."""
        return evaluate(self.path, split=split, overrides=overrides)

    def export(self, path: _PathLike, format: str | None = None) -> Path:  # noqa: A002
        """Write it as `harness checkpoint export` does."""
        return export_checkpoint(self.path, path, format)


def _checkpoint(view: CheckpointView) -> Checkpoint:
    return Checkpoint(view["uuid"], view["trial_id"], view["batches"], view["validation_metrics"], view["path"])


def _location(checkpoint: _PathLike) -> str:
    """Return a checkpoint's path or URL, for which the uuid of one in the home may stand."""
    given = os.fspath(checkpoint)
    return query(checkpoints.location_of, given) if checkpoints.is_a_bare_uuid(given) else given


def _reports(trial_ids: list[int], group: str | None) -> Iterator[Metrics]:
    return iter([Metrics(**report) for report in query(metrics.reports, trial_ids, group)])


@dataclass(frozen=True)
class Trial:
    id: int

    def describe(self) -> dict[str, Any]:
        """Return what `harness trial describe --json` prints, without the metrics."""
        return dict(query(trials.describe, self.id))

    @property
    def state(self) -> str:
        return str(self.describe()["state"])

    @property
    def hparams(self) -> dict[str, Any]:
        return query(trials.hyperparameters, self.id)

    def iter_metrics(self, group: str | None = None) -> Iterator[Metrics]:
        """Return the reports so far."""
        return _reports([self.id], group)

    def iter_logs(self) -> Iterator[str]:
        with connected() as connection:
            reader = connection.query(LogReader, connection.query(trials.status, self.id).experiment_id, self.id)
            return iter([line.text for line in reader.new_lines()])

    def list_checkpoints(self) -> list[Checkpoint]:
        """Return the checkpoints that are kept and whole, oldest first."""
        return [_checkpoint(view) for view in query(checkpoints.of_trials, [self.id]) if view["state"] == "COMPLETED"]

    def iter_usage(self) -> Iterator[dict[str, Any]]:
        """Return the samples of its speed and resources so far, as `harness trial usage --json` prints them."""
        return map(dict, query(usage.samples, self.id))

    def fork(self, at_batch: int | None = None, *, overrides: Sequence[str] = ()) -> "Experiment":
        """Start an experiment that branches off at that batch, by default at the newest checkpoint."""
        return Experiment(command(forking.fork, self.id, at_batch, _listed(overrides))["experiment_id"])


@dataclass(frozen=True)
class Experiment:
    id: int

    def describe(self) -> dict[str, Any]:
        """Return what `harness experiment describe --json` prints."""
        return dict(query(experiments.report, self.id))

    @property
    def state(self) -> str:
        return str(query(experiments.summary, self.id)["state"])

    def wait(self, timeout: float | None = None) -> str:
        """Wait until it has ended or is paused, and return that state. Raise TimeoutError after `timeout` seconds."""
        with connected() as connection:
            state = connection.wait(self.id, float("inf") if timeout is None else timeout)
        if state in BUSY:
            raise TimeoutError(f"Experiment {self.id} is still under way after {timeout} seconds.")
        return str(state)

    def pause(self) -> None:
        """Ask it to pause. This returns at once, as `cancel` and `kill` do, and `wait` sees it through."""
        command(control.pause, self.id)

    def activate(self) -> None:
        command(control.activate, self.id)

    def continue_(self, *, overrides: Sequence[str] = ()) -> None:
        """Train on after its end, as with a greater length or more trials."""
        _warn_of(command(control.continue_, self.id, _listed(overrides)))

    def diff(self, other: "Experiment | int") -> dict[str, Any]:
        """Return what `harness experiment diff --json` prints."""
        return dict(query(diff.diff, self.id, other.id if isinstance(other, Experiment) else other))

    def cancel(self) -> None:
        command(control.cancel, self.id)

    def kill(self) -> None:
        command(control.kill, self.id)

    def delete(self) -> None:
        """Delete it with its checkpoints, logs and metrics. A folder that stays is logged as a warning."""
        _warn_of(command(deleting.delete_experiment, self.id))

    def set_priority(self, priority: int) -> None:
        command(control.set_resource, self.id, "priority", priority)

    def set_max_slots(self, max_slots: int | None) -> None:
        command(control.set_resource, self.id, "max_slots", max_slots)

    def list_trials(self) -> list[Trial]:
        """Return its trials, best first."""
        return [Trial(number) for number in query(experiments.describe, self.id)["ranking"]]

    def iter_metrics(self, group: str | None = None) -> Iterator[Metrics]:
        """Return the reports so far, trial by trial."""
        return _reports(query(trials.ids, self.id), group)

    def top_n_checkpoints(self, limit: int) -> list[Checkpoint]:
        """Return the best checkpoint of each of the best trials."""
        return [_checkpoint(view) for view in query(checkpoints.best, self.id, max(limit, 0))]

    def top_checkpoint(self) -> Checkpoint:
        if top := self.top_n_checkpoints(1):
            return top[0]
        raise InputError(f"Experiment {self.id} has no validated checkpoint. Wait for it, or see its logs.")


def create_experiment(
    config: _PathLike | Mapping[str, Any], model_dir: _PathLike | None = None, *, overrides: Sequence[str] = ()
) -> Experiment:
    """Start an experiment in the background, from a YAML file or a dict of the same keys.

    `model_dir` holds the code. It defaults to the file's folder, or for a dict to the current one. Each of the
    `overrides` is a `KEY=VALUE`, as for `--config`.
    """
    return Experiment(create_from(config, model_dir, _listed(overrides)))


def _listed(overrides: Sequence[str]) -> Sequence[str]:
    return [overrides] if isinstance(overrides, str) else overrides


def evaluate(
    checkpoint: _PathLike,
    config: _PathLike | None = None,
    model_dir: _PathLike | None = None,
    *,
    split: str = "validation",
    overrides: Sequence[str] = (),
    weights_only: bool = False,
    trust_pickle: bool = False,
) -> dict[str, Any]:
    """Return a checkpoint's metrics, as `harness evaluate` does. Only one of this home's needs no config."""
    file, code = (None if each is None else Path(each).expanduser() for each in (config, model_dir))
    request = evaluation.Request(
        _location(checkpoint), file, code, _listed(overrides), split, weights_only, trust_pickle
    )
    return query(evaluation.evaluate, request)["metrics"]


def export_checkpoint(
    checkpoint: _PathLike,
    path: _PathLike,
    format: str | None = None,  # noqa: A002
    *,
    model: str | None = None,
    trust_pickle: bool = False,
) -> Path:
    """Write a checkpoint of any layout in another format, and return its path. Its notes are logged as warnings."""
    return _written(exporting.export(_location(checkpoint), os.fspath(path), format, model, trust_pickle))


def average_checkpoints(
    checkpoints: Sequence[_PathLike],
    path: _PathLike,
    format: str | None = None,  # noqa: A002
    *,
    model: str | None = None,
    trust_pickle: bool = False,
) -> Path:
    """Write the mean of the checkpoints' weights, and return its path."""
    locations = list(map(_location, checkpoints))
    return _written(exporting.average(locations, os.fspath(path), format, model, trust_pickle))


def _written(export: exporting.Export) -> Path:
    _warn_of(export["notes"])
    return Path(export["path"])


def _warn_of(notes: list[str]) -> None:
    for note in notes:
        logging.getLogger("harness").warning("%s", note)


def get_experiment(experiment_id: int) -> Experiment:
    return Experiment(query(experiments.summary, experiment_id)["id"])


def list_experiments() -> list[Experiment]:
    return [Experiment(number) for number in query(experiments.ids)]


def get_trial(trial_id: int) -> Trial:
    return Trial(query(trials.describe, trial_id)["id"])
