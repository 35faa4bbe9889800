"""`harness experiment create` and `continue`."""

import dataclasses
import signal
from pathlib import Path

import click

from harness.cli import options
from harness.cli.connecting import connect
from harness.cli.render.output import echo
from harness.cli.render.trials import LogFilter, outcome_lines, print_logs
from harness.cli.submit_options import read_submission, settled_start, start_options
from harness.config.loading import overrides_in
from harness.errors import InputError
from harness.protocol.initial_checkpoint import InitialCheckpoint
from harness.records import State
from harness.service import control
from harness.service.check.dry_run import try_one_batch
from harness.service.connection import Connection
from harness.service.submit import submission

_follow = click.option(
    "-f",
    "--follow",
    "--follow-first-trial",
    is_flag=True,
    help="Print its first trial's log. Ctrl-C leaves it running.",
)


@click.command()
@options.config_file
@options.code_folder
@options.overrides
@options.includes
@_follow
@click.option("--paused", is_flag=True, help="Leave it for `activate` to start.")
@click.option(
    "-t", "--test", "--test-mode", is_flag=True, help="Only train one batch, validate and save, here and now."
)
@click.option("--local", is_flag=True, help="On this machine, whatever runtime.executor says.")
@click.option("--project_id", "--project-id", expose_value=False, hidden=True)
@click.option("--template", hidden=True)
@start_options
def create(
    config: Path,
    code: Path | None,
    overrides: tuple[str, ...],
    includes: tuple[Path, ...],
    follow: bool,
    paused: bool,
    test: bool,
    local: bool,
    template: str | None,
    start: InitialCheckpoint,
) -> int:
    """Start an experiment in the background. DIR holds the code, and defaults to CONFIG's folder."""
    if follow + paused + test > 1:
        raise InputError("--follow, --paused and --test cannot be combined. Keep one.")
    if template is not None:
        raise InputError(f"There are no templates, so {template} cannot be applied. Put its keys in the config.")
    submitted = read_submission(config, code, (*overrides, *["runtime.executor=local"] * local), start, includes)
    connection = connect()
    submitted = dataclasses.replace(submitted, start=settled_start(connection.store, submitted))
    if test:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the worker and its files are cleared away
        echo("\n".join([*try_one_batch(submitted), "Model definition test succeeded. Nothing was kept."]))
        return 0
    created = submission.create(connection.store, submitted, paused)
    connection.scheduler.ensure_running()
    echo(f"Created experiment {created.id}")
    return _follow_first_trial(connection, created.id) if follow else 0


@click.command("continue")
@options.experiment_id
@options.overrides
@click.option("--config-file", type=options.PATH, metavar="FILE", help="Set the keys that this YAML file has.")
@click.option("--accept-changed-files", is_flag=True, help="Go on although linked files have changed.")
@_follow
def continue_(
    experiment_id: int, overrides: tuple[str, ...], config_file: Path | None, accept_changed_files: bool, follow: bool
) -> int:
    """Train on in the background, from the last checkpoint of an experiment that has ended or is paused."""
    connection = connect()
    overrides = (*(overrides_in(config_file) if config_file else ()), *overrides)
    control.continue_(connection.store, experiment_id, overrides, accept_changed_files)
    connection.scheduler.ensure_running()
    echo(f"Continued experiment {experiment_id}")
    return _follow_first_trial(connection, experiment_id) if follow else 0


def _follow_first_trial(connection: Connection, experiment_id: int) -> int:
    store = connection.store
    first = store.trials(experiment_id)[0]
    print_logs(connection, experiment_id, first, LogFilter(), follow=True, as_json=False)
    if not (experiment := store.experiment(experiment_id)).config.searcher.is_a_search:
        echo("\n".join([f"Experiment {experiment_id} is {experiment.state}", *outcome_lines(store, experiment)]))
    return 1 if store.trial(first.id).state is State.ERROR else 0
