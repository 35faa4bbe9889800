"""Queries about reported metrics."""

from collections.abc import Sequence
from typing import Any

from harness.config.secrets import Secrets
from harness.errors import InputError
from harness.protocol.side_files import batch_metrics
from harness.records import ALL, MetricsRecord, Page
from harness.service.queries.views import MetricsAtBatch, Report
from harness.store.store import Store


def reports(store: Store, trial_ids: Sequence[int], group: str | None = None, page: Page = ALL) -> list[Report]:
    """Return the reports of one group or of all, trial by trial and in the order in which they came."""
    trials = [store.trial(trial_id) for trial_id in trial_ids]  # This raises for an unknown trial.
    of_experiments = {number: store.experiment(number).secrets for number in {each.experiment_id for each in trials}}
    secrets = {trial.id: of_experiments[trial.experiment_id] for trial in trials}
    if group is not None:
        known = {
            shown: name
            for trial in trials
            for shown, name in groups_as_shown(store, trial.id, secrets[trial.id]).items()
        }
        if group not in known:
            raise InputError(f"group is {group!r}. Choose {' or '.join(map(repr, known))}, or leave it out for all.")
        group = known[group]
    return [as_shown(row, secrets[row.trial_id]) for row in store.reports(trial_ids, group, page)]


def groups_as_shown(store: Store, trial_id: int, secrets: Secrets) -> dict[str, str]:
    """Return the trial's groups, each under its name with the secrets hidden."""
    return {secrets.hide(group): group for group in store.metric_groups(trial_id)}


def as_shown(row: MetricsRecord, secrets: Secrets) -> Report:
    """Return the report without the secrets that its names or its texts may hold."""
    group, metrics = secrets.hide(row.kind), secrets.hidden_in_metrics(row.metrics)
    return Report(trial_id=row.trial_id, group=group, batches=row.batches, metrics=metrics, time=row.reported_at)


def from_batch(store: Store, trial_id: int, group: str, batches: float, most: int) -> list[Report]:
    """Return a group's next reports from that batch on, at the same cost however many came before."""
    secrets = store.experiment_of(trial_id).secrets
    group = groups_as_shown(store, trial_id, secrets).get(group, group)
    rows = store.metrics(trial_id, group, batches, Page(limit=most))
    if len(rows) == most:  # A batch may have two reports, and the caller goes on from the next batch.
        last = rows[-1].batches
        rows = [row for row in rows if row.batches < last]
        rows += [row for row in store.metrics(trial_id, group, last, Page(limit=2)) if row.batches == last]
    return [as_shown(row, secrets) for row in rows]


def history(store: Store, trial_id: int, group: str) -> list[MetricsAtBatch]:
    """Return one group's reports in the order of their batches."""
    secrets = store.experiment_of(trial_id).secrets
    rows = store.metrics(trial_id, groups_as_shown(store, trial_id, secrets).get(group, group))
    return [MetricsAtBatch(batches=row.batches, metrics=secrets.hidden_in_metrics(row.metrics)) for row in rows]


def of_each_batch(store: Store, trial_id: int) -> dict[int, list[dict[str, Any]]]:
    """Return the training metrics of every single batch, grouped by the position of their report."""
    hidden = store.experiment_of(trial_id).secrets.hidden_in_metrics
    found = batch_metrics.read(map(store.folder_of, store.attempts(trial_id)))
    return {batches: hidden(each) for batches, each in found.items()}
