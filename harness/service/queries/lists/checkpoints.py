"""The list of checkpoints, each with the trials that led to it and those that began from it."""

from pathlib import PurePosixPath
from typing import Literal

from harness.policy.retention import best_first
from harness.records import ALL, CheckpointRecord, Page
from harness.service.queries import checkpoints, provenance
from harness.service.queries.health import CheckpointHealth
from harness.service.queries.overviews.lineage import ancestors_of
from harness.service.queries.views import CheckpointView, Listing, SourceView
from harness.store.store import Store

SortKey = Literal["created", "size", "batches", "metric"]
_MOST_CHILDREN = 100


class CheckpointRow(CheckpointView):
    experiment_name: str | None
    metric: str
    is_best: bool  # It has its trial's best validation.
    ancestry: list[SourceView]  # what its trial started from, then what that one started from, and so on
    started: list[int]  # the trials that began from it


def listing(
    store: Store, page: Page, experiment_id: int | None, trial_id: int | None, sort: SortKey, descends: bool
) -> Listing[CheckpointRow]:
    """Return the checkpoints that are kept. By `metric`, those that are best by their own searchers come first."""
    if sort == "metric":
        records, total = store.kept_checkpoints(experiment_id, trial_id, "id", True, ALL)
        records = page.of(_by_metric(store, records, descends))
    else:
        records, total = store.kept_checkpoints(
            experiment_id, trial_id, "id" if sort == "created" else sort, descends, page
        )
    health = CheckpointHealth(store)
    return Listing(items=[_row_of(store, record, health) for record in records], total=total)


def _by_metric(store: Store, records: list[CheckpointRecord], descends: bool) -> list[CheckpointRecord]:
    """Rank each experiment's checkpoints among themselves, since two experiments' metrics need not be comparable."""
    owners = {trial.id: trial.experiment_id for trial in store.trials_by_id({each.trial_id for each in records})}
    by_experiment: dict[int, list[CheckpointRecord]] = {}
    for record in records:
        by_experiment.setdefault(owners[record.trial_id], []).append(record)
    ordered: dict[int, CheckpointRecord] = {}
    for experiment_id, own in by_experiment.items():
        ranked = best_first(own, store.experiment(experiment_id).config.searcher)
        ordered |= {each.id: each for each in (*(reversed(ranked) if descends else ranked), *own)}
    return list(ordered.values())


def _row_of(store: Store, record: CheckpointRecord, health: CheckpointHealth) -> CheckpointRow:
    trial, experiment = store.trial(record.trial_id), store.experiment_of(record.trial_id)
    view, best = checkpoints.view_of(store, record, experiment, health), store.recorded_best(trial.id)
    line = (trial, *ancestors_of(store, trial))
    sources = (provenance.source_of(store.experiment(each.experiment_id), each) for each in line)
    return CheckpointRow(
        **view,
        experiment_name=experiment.secrets.hidden_in(experiment.config.name),
        metric=experiment.config.searcher.metric,
        is_best=best is not None and best[1] == record.batches and view["searcher_metric"] is not None,
        ancestry=list(filter(None, sources)),
        started=[
            child.id
            for child in store.children_of(trial.id, Page(limit=_MOST_CHILDREN))
            if (source := provenance.source_of(store.experiment(child.experiment_id), child))
            and PurePosixPath(source["checkpoint"] or "").name == record.uuid
        ],
    )
