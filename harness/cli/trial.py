"""`harness trial`."""

import functools

import click

from harness.cli.checkpoint import download
from harness.cli.common import options
from harness.cli.common.connecting import connect
from harness.cli.common.groups import Group
from harness.cli.render.logs import LogFilter, print_logs
from harness.cli.render.output import echo, print_json, print_listing
from harness.cli.render.trials import print_trial
from harness.formats import exact_time
from harness.service import control
from harness.service.queries import experiments, trials
from harness.service.queries.usage import samples
from harness.service.queries.views import UsageSample


@click.group(cls=Group, commands=[download.of_trial], later={"fork": "experiment.create.fork"})
def trial() -> None:
    """Look at one trial, replay it, fork it, or end it."""


@trial.command()
@options.trial_id
@options.with_metrics
@options.as_json
def describe(trial_id: int, with_metrics: bool, as_json: bool) -> None:
    """Show a trial's state, hyperparameters and checkpoints. JSON always has the metrics."""
    connection = connect()
    details = connection.query(trials.describe, trial_id, with_metrics=True)
    if as_json:
        print_json(details)
    else:
        config = connection.query(experiments.config, details["experiment_id"])
        print_trial(details, config.searcher.metric, with_metrics)


@trial.command()
@options.trial_id
@options.as_csv
@options.as_json
def usage(trial_id: int, as_csv: bool, as_json: bool) -> None:
    """Print every sample of a trial's speed, and of its use of the CPU, memory and GPUs."""
    found = connect().query(samples, trial_id)
    rows = [list({**each, "time": exact_time(each["time"])}.values()) for each in found]
    print_listing([list(UsageSample.__annotations__), *rows], found, as_csv, as_json)


@trial.command()
@options.trial_id
@options.follow
@options.rank
@options.head
@options.tail
@options.as_json
def logs(trial_id: int, follow: bool, rank: int | None, head: int | None, tail: int | None, as_json: bool) -> None:
    """Print what a trial wrote, over all its attempts."""
    connection = connect()
    experiment_id = connection.query(trials.status, trial_id).experiment_id
    print_logs(connection, experiment_id, trial_id, LogFilter(rank, head, tail), follow, as_json)


@trial.command()
@options.trial_id
@click.option(
    "--to-batch", type=click.IntRange(0), metavar="N", help="Stop after N batches, or with --pdb in the next."
)
@click.option("--pdb", "debugs", is_flag=True, help="Open the debugger at that batch, or at the exception.")
@click.option("--rank", type=click.IntRange(0), metavar="R", help="The rank that gets the terminal.")
@click.option("--share-gpus", is_flag=True, help="Use a GPU even if it is busy.")
def replay(trial_id: int, to_batch: int | None, debugs: bool, rank: int | None, share_gpus: bool) -> int:
    """Rerun a trial here from its nearest checkpoint, changing nothing. Exits 1 unless it does as it did."""
    from harness.cli.render.display import drop_output_once_it_blocks  # Late imports keep the other commands quick.
    from harness.service.replay import plan, rerun

    connection = connect()
    planned = connection.query(plan.plan_replay, trial_id, to_batch, debugs, rank)
    start = f"its checkpoint at batch {planned.checkpoint.batches}" if planned.checkpoint else "its start"
    end = "its failure" if planned.failure else f"batch {planned.until}"
    if planned.debug_at is not None:
        end = f"batch_idx {planned.debug_at}"
    echo(f"Replaying trial {trial_id} from {start} to {end}.")
    output = rerun.Output(functools.partial(click.echo, nl=False), drop_output_once_it_blocks)
    verdict = connection.query(rerun.replay, planned, share_gpus, output)
    if verdict.failure:
        echo(verdict.failure)
    if verdict.differences:
        echo("\n".join(["The replay does not reproduce what was recorded.", *verdict.differences]))
        return 1
    how_far = "Up to where you stopped it, the replay" if verdict.was_cut_short else "The replay"
    if verdict.same:
        echo(f"{how_far} reproduces what was recorded: {', and '.join(verdict.same)}.")
    else:
        echo(f"{how_far} met no report or checkpoint to be compared with.")
    return 0


@trial.command()
@options.trial_id
def kill(trial_id: int) -> None:
    """End a trial at once, without a checkpoint. The rest of its search goes on."""
    connect().command(control.kill_trial, trial_id)
    echo(f"Killed trial {trial_id}")
