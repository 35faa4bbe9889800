"""Queries about checkpoints. None is shown as good without a look at its files."""

import functools
import os
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from harness.checkpoint.format.file_names import is_uuid
from harness.checkpoint.stores.remote import is_url
from harness.config.sections.searcher import Searcher
from harness.errors import InputError, NotFound
from harness.policy.retention import best_first
from harness.protocol.side_files.metadata import Metadata
from harness.records import ALL, CheckpointRecord, CheckpointState, ExperimentRecord, Page, State
from harness.service.queries import provenance
from harness.service.queries.health import CheckpointHealth
from harness.service.queries.views import CheckpointReport, CheckpointView
from harness.store.store import Store


class Ranking(NamedTuple):
    """How to rank checkpoints. A field that is left out takes its value from the experiment's searcher."""

    metric: str | None = None
    smaller_is_better: bool | None = None

    def applied_to(self, searcher: Searcher) -> Searcher:
        return searcher.model_copy(update={key: value for key, value in self._asdict().items() if value is not None})


BY_THE_SEARCHER = Ranking()


def view_of(
    store: Store,
    record: CheckpointRecord,
    experiment: ExperimentRecord,
    health: CheckpointHealth,
    metric: str | None = None,
) -> CheckpointView:
    metrics = experiment.secrets.hidden_in_metrics(record.metrics)
    return CheckpointView(
        uuid=record.uuid,
        experiment_id=experiment.id,
        trial_id=record.trial_id,
        state=health.state_of(record),
        batches=record.batches,
        reason=record.reason,
        searcher_metric=(metrics or {}).get(metric or experiment.config.searcher.metric),
        validation_metrics=metrics,
        size=record.size,
        path=store.location_of(record),
        created_at=record.created_at,
    )


def _views_of(store: Store, records: Iterable[CheckpointRecord]) -> list[CheckpointView]:
    health, experiment_of = CheckpointHealth(store), functools.cache(store.experiment_of)
    return [view_of(store, each, experiment_of(each.trial_id), health) for each in records]


def record_of(store: Store, uuid: str) -> CheckpointRecord:
    if record := store.checkpoint_in_any_state(uuid):
        return record
    raise NotFound(f"There is no checkpoint {uuid}. See `harness checkpoint list`, or `inspect` a path.")


def kept_checkpoint(store: Store, uuid: str) -> CheckpointRecord:
    if (record := record_of(store, uuid)).state is not CheckpointState.COMPLETED:
        raise NotFound(f"Checkpoint {uuid} is no longer kept. Choose one from `harness checkpoint list`.")
    return record


def is_a_bare_uuid(given: str) -> bool:
    """Return whether a user means a checkpoint of the home by this, and not a folder that has such a name."""
    return is_uuid(given) and not os.path.lexists(given)


def uuid_at(store: Store, location: str) -> str:
    """Return the uuid of the checkpoint at that path or URL. A copy is refused, lest its original be deleted."""

    def resolved(text: str) -> str:
        return text.rstrip("/") if is_url(text) else os.path.realpath(text)

    record = store.checkpoint_in_any_state(PurePosixPath(location).name)
    if record is None or resolved(store.location_of(record)) != resolved(location):
        raise NotFound(f"This home has no checkpoint at {location}. Give a path from `harness checkpoint list`.")
    return record.uuid


def location_of(store: Store, uuid: str) -> str:
    return store.location_of(kept_checkpoint(store, uuid))


def describe(store: Store, uuid: str) -> CheckpointView:
    return _views_of(store, [record_of(store, uuid)])[0]


def report(store: Store, uuid: str) -> CheckpointReport:
    """Return the description together with the code that made it, which takes a search of its trial's events."""
    record = record_of(store, uuid)
    attempt, experiment = store.attempt_that_saved(record), store.experiment_of(record.trial_id)
    origin = provenance.of_code(store, experiment, attempt.code_version) if attempt else None
    version, git = attempt.code_version if attempt else None, origin["git"] if origin else None
    return CheckpointReport(**describe(store, uuid), code_version=version, git=git)


def local_folder(store: Store, uuid: str) -> Path:
    return store.path_of(record_of(store, uuid))


def metadata(store: Store, uuid: str) -> dict[str, Any]:
    """Return what a script or a client has noted about the checkpoint, or else its position."""
    record = record_of(store, uuid)
    trial_folder = store.home.trial(store.trial(record.trial_id).experiment_id, record.trial_id)
    return Metadata(trial_folder).read(uuid) or {"steps_completed": record.batches}


def of_trials(
    store: Store, trial_ids: Iterable[int], with_deleted: bool = False, page: Page = ALL
) -> list[CheckpointView]:
    """Return the checkpoints trial by trial, oldest first."""
    states = CheckpointState if with_deleted else (CheckpointState.COMPLETED, CheckpointState.DAMAGED)
    return _views_of(store, store.checkpoints_of((store.trial(each).id for each in trial_ids), states, page))


def _kept_records(store: Store, experiment_id: int, trial_id: int | None) -> list[CheckpointRecord]:
    records = store.experiment_checkpoints(store.experiment(experiment_id).id)
    return [record for record in records if trial_id in (None, record.trial_id)]


def kept(store: Store, experiment_id: int, trial_id: int | None = None) -> list[CheckpointView]:
    """Return what retention has kept of an experiment, or of one of its trials, newest first."""
    return _views_of(store, _kept_records(store, experiment_id, trial_id))


def ranked_records(store: Store, records: list[CheckpointRecord], searcher: Searcher) -> list[CheckpointRecord]:
    """Return the checkpoints that have the searcher's metric, best first. Those of failed trials come last.

    With repeats, they come sample by sample, so that no lucky seed leads.
    """
    trials = store.trials_by_id({record.trial_id for record in records})
    failed = {trial.id for trial in trials if trial.state is State.ERROR}
    by_metric = best_first(sorted(records, key=lambda each: each.id), searcher)
    places: dict[int, int] = {}
    if searcher.repeats > 1 and trials:
        samples = store.ranked_samples(store.trials(trials[0].experiment_id), searcher)
        places = {trial.id: place for place, sample in enumerate(samples) for trial in sample.trials}
    return sorted(by_metric, key=lambda each: (each.trial_id in failed, places.get(each.trial_id, 0)))


def best(
    store: Store,
    experiment_id: int,
    count: int | None,
    ranking: Ranking = BY_THE_SEARCHER,
    trial_id: int | None = None,
    one_per_trial: bool = True,
) -> list[CheckpointView]:
    """Return up to `count` checkpoints that are whole and have a validation, best first."""
    experiment, health = store.experiment(experiment_id), CheckpointHealth(store)
    searcher = ranking.applied_to(experiment.config.searcher)
    chosen: dict[int, CheckpointRecord] = {}
    for record in ranked_records(store, _kept_records(store, experiment_id, trial_id), searcher):
        key = record.trial_id if one_per_trial else record.id
        if len(chosen) != count and key not in chosen and health.fault_of(record) is None:
            chosen[key] = record
    return [view_of(store, record, experiment, health, searcher.metric) for record in chosen.values()]


def best_or_refuse(
    store: Store, experiment_id: int, count: int, ranking: Ranking, trial_id: int | None = None
) -> list[CheckpointView]:
    found = best(store, experiment_id, count, ranking, trial_id)
    if count and not found:
        owner = f"Trial {trial_id}" if trial_id else f"Experiment {experiment_id}"
        metric = ranking.applied_to(store.experiment(experiment_id).config.searcher).metric
        raise InputError(
            f"{owner} has no checkpoint with a validation of {metric}. "
            f"`harness checkpoint list {experiment_id}` shows those that it has."
        )
    return found
