import click

from harness.cli import options
from harness.cli.describing import print_logs, print_trial
from harness.cli.output import print_json
from harness.scheduler import views
from harness.scheduler.connection import Connection


@click.group()
def trial() -> None:
    """Look at one trial."""


@trial.command()
@options.trial_id
@options.with_metrics
@options.as_json
def describe(trial_id: int, with_metrics: bool, as_json: bool) -> None:
    """Show a trial's state, hyperparameters and checkpoints. JSON always has the metrics."""
    store = Connection().store
    details = views.trial_details(store, store.trial(trial_id), with_metrics=True)
    if as_json:
        print_json(details)
    else:
        print_trial(details, store.experiment(details["experiment_id"]).config.searcher.metric, with_metrics)


@trial.command()
@options.trial_id
@options.follow
@options.rank
@options.as_json
def logs(trial_id: int, follow: bool, rank: int | None, as_json: bool) -> None:
    """Print what a trial wrote, over all its attempts."""
    connection = Connection()
    record = connection.store.trial(trial_id)
    print_logs(connection, record.experiment_id, record, follow, rank, as_json)
