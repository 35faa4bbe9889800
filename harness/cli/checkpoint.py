import click

from harness.cli import options
from harness.cli.connection import Connection
from harness.cli.output import byte_size, print_json, print_table
from harness.scheduler import views


@click.group()
def checkpoint() -> None:
    """Find checkpoints."""


@checkpoint.command("list")
@click.argument("experiment_id", type=options.ID, required=False)
@click.option("-a", "--all", "with_deleted", is_flag=True, help="Include those that retention has deleted.")
@options.as_json
def list_(experiment_id: int | None, with_deleted: bool, as_json: bool) -> None:
    """List the checkpoints of one experiment, or of all, oldest first."""
    store = Connection().store
    experiments = [store.experiment(experiment_id)] if experiment_id else store.experiments()
    trials = [trial for experiment in experiments for trial in store.trials(experiment.id)]
    found = [view for trial in trials for view in views.checkpoint_list(store, trial, with_deleted)]
    if as_json:
        print_json(found)
        return
    keys = ("experiment_id", "trial_id", "batches", "searcher_metric", "state", "reason")
    rows = [(*(view[key] for key in keys), byte_size(view["size"]), view["path"]) for view in found]
    print_table([("Experiment", "Trial", "Batches", "Metric", "State", "Reason", "Size", "Path"), *rows])
