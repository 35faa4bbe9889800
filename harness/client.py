"""Experiments from Python: what the `harness experiment` commands do, in the same home.

Every object reads the home when it is asked, so none goes stale. Faults are raised as `harness.HarnessError`.
"""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.records import BUSY, TrialRecord
from harness.service import control
from harness.service.connection import connected
from harness.service.downloads import copy_out
from harness.service.queries import experiments
from harness.service.queries.logs import LogReader
from harness.service.submit import creating
from harness.store.store import Store

__all__ = [
    "Checkpoint",
    "Experiment",
    "Metrics",
    "Trial",
    "create_experiment",
    "get_experiment",
    "get_trial",
    "list_experiments",
]

_PathLike = str | os.PathLike[str]


def _reports(store: Store, trials: list[TrialRecord], group: str | None) -> Iterator["Metrics"]:
    experiments.check_group(store, trials, group)
    return iter([Metrics(**row) for row in experiments.metric_rows(store, trials, group)])


@dataclass(frozen=True)
class Metrics:
    """One report."""

    trial_id: int
    group: str
    batches: int
    metrics: dict[str, Any]


@dataclass(frozen=True)
class Checkpoint:
    uuid: str
    trial_id: int
    batches: int
    validation_metrics: dict[str, Any] | None
    path: str  # or URL, for as long as retention keeps it

    def download(self, path: _PathLike | None = None) -> Path:
        """Copy it to the folder `path`, by default `checkpoints/UUID`, which `harness.load_trial` takes."""
        with connected() as connection:
            return copy_out(connection.store, self.uuid, Path("checkpoints", self.uuid) if path is None else Path(path))


def _checkpoint(view: experiments.View) -> Checkpoint:
    return Checkpoint(**{field.name: view[field.name] for field in dataclasses.fields(Checkpoint)})


@dataclass(frozen=True)
class Trial:
    id: int

    def describe(self) -> dict[str, Any]:
        """What `harness trial describe --json` prints, without the metrics."""
        with connected() as connection:
            return experiments.trial_details(connection.store, connection.store.trial(self.id), with_metrics=False)

    @property
    def state(self) -> str:
        return str(self.describe()["state"])

    @property
    def hparams(self) -> dict[str, Any]:
        with connected() as connection:
            return dict(connection.store.trial(self.id).hparams)

    def iter_metrics(self, group: str | None = None) -> Iterator[Metrics]:
        """The reports so far."""
        with connected() as connection:
            return _reports(connection.store, [connection.store.trial(self.id)], group)

    def iter_logs(self) -> Iterator[str]:
        with connected() as connection:
            reader = LogReader(connection.store, [connection.store.trial(self.id)])
            return iter([line.text for line in reader.new_lines()])

    def list_checkpoints(self) -> list[Checkpoint]:
        """Oldest first."""
        with connected() as connection:
            listed = experiments.checkpoint_list(connection.store, connection.store.trial(self.id), with_deleted=False)
        return [_checkpoint(view) for view in listed if view["state"] == "COMPLETED"]


@dataclass(frozen=True)
class Experiment:
    id: int

    def describe(self) -> dict[str, Any]:
        """What `harness experiment describe --json` prints."""
        with connected() as connection:
            return experiments.experiment_details(
                connection.store, connection.store.experiment(self.id), with_metrics=False
            )

    @property
    def state(self) -> str:
        with connected() as connection:
            return str(experiments.experiment_summary(connection.store, connection.store.experiment(self.id))["state"])

    def wait(self, timeout: float | None = None) -> str:
        """Until it has ended or is paused, and return that state. Raises TimeoutError after `timeout` seconds."""
        with connected() as connection:
            state = connection.wait(self.id, float("inf") if timeout is None else timeout).state
        if state in BUSY:
            raise TimeoutError(f"Experiment {self.id} is still under way after {timeout} seconds.")
        return str(state)

    def pause(self) -> None:
        """Returns at once, as `cancel` and `kill` do. `wait` sees it through."""
        with connected() as connection:
            control.pause(connection.store, self.id)

    def activate(self) -> None:
        with connected() as connection:
            control.activate(connection.store, self.id)

    def cancel(self) -> None:
        with connected() as connection:
            control.stop(connection.store, self.id, kill=False)

    def kill(self) -> None:
        with connected() as connection:
            control.stop(connection.store, self.id, kill=True)

    def delete(self) -> None:
        """With its checkpoints, logs and metrics."""
        with connected() as connection:
            control.delete(connection.store, self.id)

    def set_priority(self, priority: int) -> None:
        with connected() as connection:
            control.set_resource(connection.store, self.id, "priority", priority)

    def set_max_slots(self, max_slots: int | None) -> None:
        with connected() as connection:
            control.set_resource(connection.store, self.id, "max_slots", max_slots)

    def list_trials(self) -> list[Trial]:
        """Best first."""
        return [Trial(number) for number in self.describe()["ranking"]]

    def iter_metrics(self, group: str | None = None) -> Iterator[Metrics]:
        """The reports so far, trial by trial."""
        with connected() as connection:
            trials = connection.store.trials(connection.store.experiment(self.id).id)
            return _reports(connection.store, trials, group)

    def top_n_checkpoints(self, limit: int) -> list[Checkpoint]:
        """The best checkpoint of each of the best trials."""
        with connected() as connection:
            top = experiments.top_checkpoints(connection.store, connection.store.experiment(self.id), max(limit, 0))
        return list(map(_checkpoint, top))

    def top_checkpoint(self) -> Checkpoint:
        for checkpoint in self.top_n_checkpoints(1):
            return checkpoint
        raise InputError(f"Experiment {self.id} has no validated checkpoint. Wait for it, or see its logs.")


def create_experiment(
    config: _PathLike | Mapping[str, Any], model_dir: _PathLike | None = None, *, overrides: Sequence[str] = ()
) -> Experiment:
    """Start an experiment in the background, from a YAML file or a dict of the same keys.

    `model_dir` holds the code. It defaults to the file's folder, or for a dict to the current one. Each of the
    `overrides` is a `KEY=VALUE`, as for `--config`.
    """
    overrides = [overrides] if isinstance(overrides, str) else overrides
    return Experiment(creating.create_from(config, model_dir, overrides))


def get_experiment(experiment_id: int) -> Experiment:
    with connected() as connection:
        return Experiment(connection.store.experiment(experiment_id).id)


def list_experiments() -> list[Experiment]:
    with connected() as connection:
        return [Experiment(record.id) for record in connection.store.experiments()]


def get_trial(trial_id: int) -> Trial:
    with connected() as connection:
        return Trial(connection.store.trial(trial_id).id)
