"""Determined's `Experiment`."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import harness.client
from harness.service import control
from harness.service.connection import command, query
from harness.service.downloads import pack_code
from harness.service.queries import experiments, trials
from harness.service.queries.checkpoints import Ranking

from .. import _absent
from . import _checkpoint
from ._checkpoint import Checkpoint
from ._enums import ExperimentState, OrderBy, TrialSortBy, state_of
from ._trial import Trial


class Experiment:
    def __init__(self, experiment_id: int) -> None:
        self.id = experiment_id
        self._ours = harness.client.Experiment(experiment_id)
        self.reload()

    def reload(self) -> None:
        self._summary = summary = query(experiments.summary, self.id)
        self.config = query(experiments.config, self.id).as_trials_see_it()
        self.state = state_of(ExperimentState, summary["state"])
        self.name, self.description, self.labels = summary["name"], summary["description"], set(summary["labels"])
        self.progress, self.archived = summary["progress"], summary["archived"]

    def wait(self, interval: float = 5.0) -> Any:
        """Wait, and return the state that the experiment ended in."""
        state = self._ours.wait()
        self.reload()
        if state == "PAUSED":
            raise ValueError(f"Experiment {self.id} is paused, so it will not end. Activate it, and wait again.")
        return self.state

    def pause(self) -> None:
        self._ours.pause()

    def activate(self) -> None:
        self._ours.activate()

    def cancel(self) -> None:
        self._ours.cancel()

    def kill(self) -> None:
        self._ours.kill()

    def delete(self) -> None:
        self._ours.delete()

    def archive(self) -> None:
        self._change(control.set_archived, True)

    def unarchive(self) -> None:
        self._change(control.set_archived, False)

    def set_name(self, name: str) -> None:
        self._change(control.set_keys, {"name": name})

    def set_description(self, description: str) -> None:
        self._change(control.set_keys, {"description": description})

    def set_labels(self, labels: Iterable[str]) -> None:
        self._change(control.set_keys, {"labels": sorted(labels)})

    def add_label(self, label: str) -> None:
        self._change(control.relabel, [label])

    def remove_label(self, label: str) -> None:
        self._change(control.relabel, [], [label])

    def _change(self, change: Any, *arguments: Any) -> None:
        command(change, self.id, *arguments)
        self.reload()

    def list_trials(self, sort_by: Any = TrialSortBy.ID, order_by: OrderBy = OrderBy.ASCENDING) -> list[Trial]:
        found = [Trial(number) for number in query(trials.ids, self.id)]
        keys = {trial: trial._sort_key(sort_by, self.config["searcher"]["metric"]) for trial in found}
        known = [trial for trial in found if keys[trial] is not None]
        known.sort(key=keys.__getitem__, reverse=order_by is OrderBy.DESCENDING)
        return [*known, *(trial for trial in found if keys[trial] is None)]

    get_trials = iter_trials = list_trials

    def await_first_trial(self, interval: float = 0.1) -> Trial:
        """Return the first trial, which is created with the experiment."""
        return self.list_trials()[0]

    def list_checkpoints(
        self, sort_by: Any = None, order_by: Any = None, max_results: int | None = None
    ) -> list[Checkpoint]:
        return _checkpoint.listed(self.id, None, sort_by, order_by, max_results)

    def top_n_checkpoints(
        self, limit: int, sort_by: str | None = None, smaller_is_better: bool | None = None
    ) -> list[Checkpoint]:
        return _checkpoint.best(self.id, None, limit, Ranking(sort_by, smaller_is_better))

    def top_checkpoint(self, sort_by: str | None = None, smaller_is_better: bool | None = None) -> Checkpoint:
        return self.top_n_checkpoints(1, sort_by, smaller_is_better)[0]

    def download_code(self, output_dir: str | os.PathLike[str] | None = None) -> str:
        return str(command(pack_code, self.id, Path(output_dir or ""))[0])

    def get_config(self) -> dict[str, Any]:
        return self.config

    def __getattr__(self, name: str) -> Any:
        raise _absent.error_for("determined.experimental.Experiment", name)

    def __repr__(self) -> str:
        return f"Experiment(id={self.id})"
