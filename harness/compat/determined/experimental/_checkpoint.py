"""Determined's `Checkpoint`."""

import json
import operator
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.checkpoint.errors import CheckpointNotFound
from harness.checkpoint.format import script_folder
from harness.errors import InputError
from harness.service import control, deleting
from harness.service.connection import command, connected, query
from harness.service.downloads import copy_out
from harness.service.queries import checkpoints, experiments, trials
from harness.service.queries.checkpoints import Ranking

from .. import _absent
from ._enums import CheckpointSortBy, CheckpointState, DownloadMode, OrderBy

_STATES = {"COMPLETED": CheckpointState.COMPLETED, "DAMAGED": CheckpointState.ERROR}
_COLUMNS = {
    CheckpointSortBy.UUID: "uuid",
    CheckpointSortBy.TRIAL_ID: "trial_id",
    CheckpointSortBy.BATCH_NUMBER: "batches",
    CheckpointSortBy.STATE: "state",
}


@dataclass(frozen=True)
class CheckpointTrainingMetadata:
    experiment_config: dict[str, Any]
    experiment_id: int
    trial_id: int
    hparams: dict[str, Any]
    validation_metrics: dict[str, Any]


class Checkpoint:
    def __init__(self, uuid: str) -> None:
        self.uuid = uuid
        self.reload()

    def reload(self) -> None:
        try:
            view = query(checkpoints.describe, self.uuid)
        except InputError as error:
            raise CheckpointNotFound(str(error)) from None
        experiment_id, trial_id = view["experiment_id"], view["trial_id"]
        with connected() as connection:
            config = connection.query(experiments.config, experiment_id).as_trials_see_it()
            hparams = connection.query(trials.hyperparameters, trial_id)
            folder = connection.query(checkpoints.local_folder, self.uuid)
            self.metadata = connection.query(checkpoints.metadata, self.uuid)
        self.state = _STATES.get(view["state"], CheckpointState.DELETED)
        self.report_time = view["created_at"]
        self.resources = {name: path.stat().st_size for name, path in script_folder.files_in(folder)}
        validation = {"avgMetrics": view["validation_metrics"], "batchMetrics": None}
        self.training = CheckpointTrainingMetadata(config, experiment_id, trial_id, hparams, validation)

    def __getattr__(self, name: str) -> Any:
        """Return the attributes that Determined's earlier releases had on the checkpoint itself."""
        if name in ("hparams", "experiment_config", "experiment_id", "trial_id"):
            return getattr(self.training, name)
        if name == "validation":
            return {"metrics": {"validationMetrics": self.training.validation_metrics["avgMetrics"]}}
        raise _absent.error_for("determined.experimental.Checkpoint", name)

    def load(self, path: str | os.PathLike[str] | None = None, **kwargs: Any) -> Any:
        from ..pytorch import load_trial_from_checkpoint_path  # imports torch

        return load_trial_from_checkpoint_path(self.download(path), **kwargs)

    def download(self, path: str | os.PathLike[str] | None = None, mode: DownloadMode = DownloadMode.AUTO) -> str:
        """Copy the checkpoint. A PyTorchTrial's gets Determined's files, such as `state_dict.pth`, beside ours."""
        target = Path("checkpoints", self.uuid) if path is None else Path(path)
        folder = command(copy_out, self.uuid, target, for_determined=True)
        script_folder.write_metadata(folder, script_folder.read_metadata(folder) | self.metadata)
        return str(target.expanduser())

    def write_metadata_file(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(json.dumps(self.metadata, indent=2))

    def add_metadata(self, metadata: Mapping[str, Any]) -> None:
        self.reload()
        self._set_metadata(_overlaid(self.metadata, metadata))

    def remove_metadata(self, keys: Iterable[str]) -> None:
        self.reload()
        removed = set(keys)
        self._set_metadata({key: value for key, value in self.metadata.items() if key not in removed})

    def _set_metadata(self, metadata: dict[str, Any]) -> None:
        command(control.set_checkpoint_metadata, self.training.trial_id, self.uuid, metadata)
        self.metadata = metadata

    def delete(self) -> None:
        command(deleting.delete_checkpoints, [self.uuid])
        self.state = CheckpointState.DELETED

    def __repr__(self) -> str:
        return f"Checkpoint(uuid={self.uuid}, trial_id={self.training.trial_id})"


def _overlaid(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    both = {key for key in over if isinstance(over[key], Mapping) and isinstance(under.get(key), Mapping)}
    return {**under, **over, **{key: _overlaid(under[key], over[key]) for key in both}}


def listed(experiment_id: int, trial_id: int | None, sort_by: Any, order_by: Any, most: int | None) -> list[Checkpoint]:
    """Return the checkpoints in that order. By default the best come first, and those without a validation last."""
    newest_first = [view for view in query(checkpoints.kept, experiment_id, trial_id) if view["state"] == "COMPLETED"]
    oldest_first = newest_first[::-1]
    views = sorted(oldest_first, key=operator.itemgetter("trial_id", "batches"))
    if sort_by is CheckpointSortBy.END_TIME:
        views = newest_first if order_by is OrderBy.DESCENDING else oldest_first
    elif sort_by in _COLUMNS:
        views.sort(key=operator.itemgetter(_COLUMNS[sort_by]), reverse=order_by is OrderBy.DESCENDING)
    else:
        smaller_first = None if order_by is None else order_by is OrderBy.ASCENDING
        ranking = Ranking(sort_by if isinstance(sort_by, str) else None, smaller_first)
        views = query(checkpoints.best, experiment_id, None, ranking, trial_id, one_per_trial=False) + views
    return [Checkpoint(uuid) for uuid in list(dict.fromkeys(view["uuid"] for view in views))[:most]]


def best(experiment_id: int, trial_id: int | None, count: int, ranking: Ranking) -> list[Checkpoint]:
    """Return the best checkpoints, at most one of each trial."""
    return [
        Checkpoint(view["uuid"]) for view in query(checkpoints.best_or_refuse, experiment_id, count, ranking, trial_id)
    ]
