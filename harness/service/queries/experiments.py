"""Queries about experiments."""

from harness.config.experiment import ExperimentConfig
from harness.policy.search.samples import SampleResult, rank_samples
from harness.records import ALL, Page
from harness.scheduler.searches.history import progress_in_brief, progress_of
from harness.service.queries import importance, provenance, trials
from harness.service.queries.health import CheckpointHealth
from harness.service.queries.summaries import cause_of_waiting, summary_of
from harness.service.queries.views import ExperimentReport, ExperimentSummary, ExperimentView, SampleView
from harness.store.store import Store


def ids(store: Store, page: Page = ALL) -> list[int]:
    return [experiment.id for experiment in store.experiments(page=page)]


def config(store: Store, experiment_id: int) -> ExperimentConfig:
    return store.experiment(experiment_id).config


def waiting_for(store: Store, experiment_id: int) -> str | None:
    return cause_of_waiting(store, store.experiment(experiment_id))


def summary(store: Store, experiment_id: int) -> ExperimentSummary:
    experiment = store.experiment(experiment_id)
    return summary_of(store, experiment, progress_in_brief(store, experiment))


def describe(store: Store, experiment_id: int, with_metrics: bool = False) -> ExperimentView:
    """Return the experiment with all its trials, and their ranking. `trials.of_experiment` gives a page of them."""
    experiment = store.experiment(experiment_id)
    progress, health = progress_of(store, experiment), CheckpointHealth(store)
    views = [trials.view_of(store, experiment, trial, progress, health, with_metrics) for trial in progress.trials]
    bests = {view["id"]: view["best_validation"]["value"] for view in views if view["best_validation"]}
    samples = rank_samples(progress.trials, bests, experiment.config.searcher)
    return ExperimentView(
        **summary_of(store, experiment, progress),
        config=experiment.config.as_shown(),
        trials=views,
        ranking=[trial.id for sample in samples for trial in sample.trials],
        samples=[_sample_view(sample) for sample in samples],
    )


def report(store: Store, experiment_id: int, with_metrics: bool = False) -> ExperimentReport:
    """Return the description together with what is too costly to poll."""
    experiment = store.experiment(experiment_id)
    versions = [provenance.of_code(store, experiment, each) for each in range(1, experiment.code_version + 1)]
    return ExperimentReport(
        **describe(store, experiment_id, with_metrics),
        importance=importance.of_experiment(store, experiment_id),
        provenance=versions[-1],
        code_versions=list(filter(None, versions)),
    )


def _sample_view(sample: SampleResult) -> SampleView:
    trial_ids = [trial.id for trial in sample.trials]
    return SampleView(trial_ids=trial_ids, results=len(sample.values), mean=sample.mean, std=sample.spread)
