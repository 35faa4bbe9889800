"""An experiment without its trials, which the leaderboard gives by the page."""

from typing import Any

from typing_extensions import TypedDict

from harness.config.sections.hyperparameters import ranges
from harness.config.yaml.writer import write_yaml
from harness.policy.search.methods import method_of
from harness.records import State
from harness.service.queries import provenance
from harness.service.queries.lists.experiments import ExperimentRow, row
from harness.service.queries.views import ProvenanceView, SourceView
from harness.store.store import Store


class ExperimentOverview(ExperimentRow):
    repeats: int
    varied: int  # how many of its hyperparameters vary
    has_rungs: bool
    priority: int
    source: SourceView | None
    failed_trials: int  # A trial that diverged has a result, and is not among them.
    first_failed_trial_id: int | None


class ConfigView(TypedDict):
    """The config with every default, and with its secrets hidden."""

    config: dict[str, Any]
    yaml: str


def overview(store: Store, experiment_id: int) -> ExperimentOverview:
    with store.snapshot():
        experiment, summary = store.experiment(experiment_id), row(store, experiment_id)
        config, unfinished = experiment.config, store.trials_not_at_rest(experiment_id)
        failed = [trial.id for trial in unfinished if trial.has_failed]
        diverged = [trial.id for trial in unfinished if experiment.state is State.ERROR and trial.has_diverged]
        return ExperimentOverview(
            **summary,
            repeats=config.searcher.repeats,
            varied=len(ranges(config.hyperparameters)),
            has_rungs=method_of(config).stops_early,
            priority=config.resources.priority,
            source=provenance.source_of(experiment, store.trial(summary["first_trial_id"])),
            failed_trials=len(failed),
            first_failed_trial_id=next(iter(failed or diverged), None),
        )


def config_of(store: Store, experiment_id: int) -> ConfigView:
    shown = store.experiment(experiment_id).config.as_shown()
    return ConfigView(config=shown, yaml=write_yaml(shown))


def provenance_of(store: Store, experiment_id: int, version: int | None) -> ProvenanceView | None:
    """Return where a version of its code came from. Release 0.1.0 did not record that."""
    experiment = store.experiment(experiment_id)
    return provenance.of_code(store, experiment, provenance.checked_version(experiment, version))
