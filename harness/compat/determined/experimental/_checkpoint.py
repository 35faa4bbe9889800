import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.checkpoint.errors import CheckpointNotFound
from harness.checkpoint.format import script_folder
from harness.errors import InputError
from harness.protocol.metadata import Metadata
from harness.records import CheckpointRecord, TrialRecord
from harness.service import control
from harness.service.connection import connected
from harness.service.downloads import copy_out
from harness.service.queries import experiments
from harness.service.queries.health import CheckpointHealth
from harness.store.store import Store

from .. import _absent
from ._enums import CheckpointSortBy, CheckpointState, DownloadMode, OrderBy

_STATES = {"COMPLETED": CheckpointState.COMPLETED, "DAMAGED": CheckpointState.ERROR}
_COLUMNS = {
    CheckpointSortBy.UUID: "uuid",
    CheckpointSortBy.TRIAL_ID: "trial_id",
    CheckpointSortBy.BATCH_NUMBER: "batches",
    CheckpointSortBy.END_TIME: "id",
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
        with connected() as connection:
            store = connection.store
            if (record := store.checkpoint_in_any_state(self.uuid)) is None:
                raise CheckpointNotFound(f"There is no checkpoint {self.uuid}. See `harness checkpoint list`.")
            trial, folder = store.trial(record.trial_id), store.path_of(record)
            config = store.experiment(trial.experiment_id).config.as_trials_see_it()
            state = CheckpointHealth(store).state_of(record)
            self._notes = Metadata(store.home.trial(trial.experiment_id, trial.id))
        self.state = _STATES.get(state, CheckpointState.DELETED)
        self.report_time = record.created_at
        self.metadata = self._notes.read(self.uuid) or {"steps_completed": record.batches}
        self.resources = {name: path.stat().st_size for name, path in script_folder.files_in(folder)}
        validation = {"avgMetrics": record.metrics, "batchMetrics": None}
        self.training = CheckpointTrainingMetadata(config, trial.experiment_id, trial.id, trial.hparams, validation)

    def __getattr__(self, name: str) -> Any:
        """Earlier releases had these on the checkpoint itself."""
        if name in ("hparams", "experiment_config", "experiment_id", "trial_id"):
            return getattr(self.training, name)
        if name == "validation":
            return {"metrics": {"validationMetrics": self.training.validation_metrics["avgMetrics"]}}
        raise _absent.error_for("determined.experimental.Checkpoint", name)

    def load(self, path: str | os.PathLike[str] | None = None, **kwargs: Any) -> Any:
        from ..pytorch import load_trial_from_checkpoint_path  # imports torch

        return load_trial_from_checkpoint_path(self.download(path), **kwargs)

    def download(self, path: str | os.PathLike[str] | None = None, mode: DownloadMode = DownloadMode.AUTO) -> str:
        """A PyTorchTrial's checkpoint gets Determined's files, `state_dict.pth` among them, beside ours."""
        target = Path("checkpoints", self.uuid) if path is None else Path(path)
        with connected() as connection:
            folder = copy_out(connection.store, self.uuid, target, for_determined=True)
        script_folder.write_metadata(folder, script_folder.read_metadata(folder) | self.metadata)
        return str(target.expanduser())

    def write_metadata_file(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(json.dumps(self.metadata, indent=2))

    def add_metadata(self, metadata: Mapping[str, Any]) -> None:
        self.reload()
        self._notes.write(self.uuid, merged := _overlaid(self.metadata, metadata))
        self.metadata = merged

    def remove_metadata(self, keys: Iterable[str]) -> None:
        self.reload()
        self.metadata = {key: value for key, value in self.metadata.items() if key not in set(keys)}
        self._notes.write(self.uuid, self.metadata)

    def delete(self) -> None:
        with connected() as connection:
            control.delete_checkpoints(connection.store, [self.uuid])
        self.state = CheckpointState.DELETED

    def __repr__(self) -> str:
        return f"Checkpoint(uuid={self.uuid}, trial_id={self.training.trial_id})"


def _overlaid(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    both = {key for key in over if isinstance(over[key], Mapping) and isinstance(under.get(key), Mapping)}
    return {**under, **over, **{key: _overlaid(under[key], over[key]) for key in both}}


def listed(store: Store, trials: list[TrialRecord], sort_by: Any, order_by: Any, most: int | None) -> list[Checkpoint]:
    """Left to itself, best first, and then those without a validation."""
    records: list[CheckpointRecord] = [each for trial in trials for each in reversed(store.checkpoints(trial.id))]
    records = list(CheckpointHealth(store).intact(records))
    if sort_by in _COLUMNS:
        records.sort(key=lambda record: getattr(record, _COLUMNS[sort_by]), reverse=order_by is OrderBy.DESCENDING)
    elif trials:
        smaller_first = None if order_by is None else order_by is OrderBy.ASCENDING
        experiment, metric = store.experiment(trials[0].experiment_id), sort_by if isinstance(sort_by, str) else None
        ranked = experiments.ranked_checkpoints(
            store, records, experiments.ranking_by(experiment, metric, smaller_first)
        )
        records = [*ranked, *(record for record in records if record not in ranked)]
    return [Checkpoint(record.uuid) for record in records[:most]]


def best(
    store: Store, trials: list[TrialRecord], count: int, metric: str | None, smaller: bool | None
) -> list[Checkpoint]:
    """At most one of each trial."""
    experiment = store.experiment(trials[0].experiment_id)
    searcher = experiments.ranking_by(experiment, metric, smaller)
    top = experiments.top_checkpoints(store, experiment, count, searcher, {trial.id for trial in trials})
    if not top and count:
        raise InputError(f"Experiment {experiment.id} has no such checkpoint with a validation of {searcher.metric}.")
    return [Checkpoint(view["uuid"]) for view in top]
