"""The commands that start training in the background: `experiment create` and `continue`, and `trial fork`."""

import signal
from pathlib import Path

import click

from harness.cli.common import options
from harness.cli.common.connecting import connect
from harness.cli.common.submit_options import TakesACommand, read_submission, start_options
from harness.cli.render.logs import LogFilter, print_logs
from harness.cli.render.output import DASHBOARD_HINT, echo, notice, print_json
from harness.cli.render.trials import outcome_lines
from harness.config.loading import as_entrypoint, overrides_in
from harness.config.sections.base import LARGEST_COUNT
from harness.config.yaml.writer import write_yaml
from harness.errors import InputError
from harness.protocol.initial_checkpoint import InitialCheckpoint
from harness.records import Page, State
from harness.service import control
from harness.service.check.dry_run import try_one_batch
from harness.service.connection import Connection
from harness.service.forking import create as forking
from harness.service.queries import experiments, trials
from harness.service.submit import submission
from harness.service.submit.new_version import NewCode

_follow = click.option(
    "-f",
    "--follow",
    "--follow-first-trial",
    is_flag=True,
    help="Print its first trial's log. Ctrl-C leaves it running.",
)


@click.command(cls=TakesACommand)
@options.optional_config_file
@options.code_folder
@options.overrides
@options.includes
@_follow
@options.paused
@click.option(
    "-t", "--test", "--test-mode", is_flag=True, help="Only train one batch, validate and save, here and now."
)
@click.option("--local", is_flag=True, help="On this machine, whatever runtime.executor says.")
@click.option("--project_id", "--project-id", expose_value=False, hidden=True)
@click.option("--template", hidden=True)
@start_options
def create(
    config: Path | None,
    command: list[str],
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
    if local:
        overrides = (*overrides, "runtime.executor=local")
    submitted = read_submission(config, command, code, overrides, start, includes)
    connection = connect()
    if test:
        submitted = connection.command(submission.with_resolved_start, submitted, notice)
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the worker and its files are cleared away
        echo("\n".join([*try_one_batch(submitted), "Model definition test succeeded. Nothing was kept."]))
        return 0
    created = connection.command(submission.create, submitted, paused, notice)
    echo(f"Created experiment {created}")
    notice(DASHBOARD_HINT)
    return _follow_first_trial(connection, created) if follow else 0


@click.command(cls=TakesACommand)
@options.trial_id
@click.option(
    "--at-batch", type=click.IntRange(0, LARGEST_COUNT), metavar="N", help="Left out, at its newest checkpoint."
)
@options.overrides
@options.config_overlay
@_follow
@options.paused
@options.as_json
def fork(
    trial_id: int,
    command: list[str],
    at_batch: int | None,
    overrides: tuple[str, ...],
    config_file: Path | None,
    follow: bool,
    paused: bool,
    as_json: bool,
) -> int:
    """Start an experiment that branches off a trial at any batch, perhaps with another config or command."""
    if follow and (paused or as_json):
        raise InputError(f"--follow and {'--paused' if paused else '--json'} cannot be combined. Keep one.")
    connection = connect()
    overrides = _all_overrides(config_file, overrides, command)
    forked = connection.command(forking.fork, trial_id, at_batch, overrides, paused)
    if as_json:
        print_json(forked)
        return 0
    for note in forked["notes"]:
        notice(note)
    if forked["replays_from"] is not None:
        notice(f"It first replays trial {trial_id} from batch {forked['replays_from']} to {forked['at_batch']}.")
    echo(f"Created experiment {forked['experiment_id']}")
    return _follow_first_trial(connection, forked["experiment_id"]) if follow else 0


@click.command("continue", cls=TakesACommand)
@options.experiment_id
@options.overrides
@options.config_overlay
@click.option("--code", type=options.PATH, metavar="DIR", help="Go on with the code in this folder, as a new version.")
@options.includes
@click.option("--accept-changed-files", is_flag=True, help="Go on although linked files have changed.")
@_follow
def continue_(
    experiment_id: int,
    command: list[str],
    overrides: tuple[str, ...],
    config_file: Path | None,
    code: Path | None,
    includes: tuple[Path, ...],
    accept_changed_files: bool,
    follow: bool,
) -> int:
    """Train on in the background, from the last checkpoint of an experiment that has ended or is paused."""
    if includes and code is None:
        raise InputError("--include adds to new code. Give its folder with --code.")
    connection = connect()
    overrides = _all_overrides(config_file, overrides, command)
    new_code = None if code is None else NewCode(code.expanduser(), includes)
    (first,) = connection.query(trials.ids, experiment_id, Page(limit=1))
    earlier_attempts = connection.query(trials.status, first).attempts
    for note in connection.command(control.continue_, experiment_id, overrides, accept_changed_files, new_code):
        notice(note)
    echo(f"Continued experiment {experiment_id}")
    if code is not None:
        echo(f"It runs version {connection.query(experiments.summary, experiment_id)['code_version']} of its code.")
    return _follow_first_trial(connection, experiment_id, earlier_attempts) if follow else 0


def _all_overrides(config_file: Path | None, overrides: tuple[str, ...], command: list[str]) -> tuple[str, ...]:
    from_the_file = overrides_in(config_file) if config_file else []
    entrypoint = [f"entrypoint={write_yaml(as_entrypoint(command))}"] if command else []
    return *from_the_file, *overrides, *entrypoint


def _follow_first_trial(connection: Connection, experiment_id: int, after_attempt: int = 0) -> int:
    (first,) = connection.query(trials.ids, experiment_id, Page(limit=1))
    print_logs(connection, experiment_id, first, LogFilter(after_attempt=after_attempt), follow=True, as_json=False)
    if not connection.query(experiments.config, experiment_id).searcher.is_a_search:
        state = connection.query(experiments.summary, experiment_id)["state"]
        echo("\n".join([f"Experiment {experiment_id} is {state}", *outcome_lines(connection, experiment_id)]))
    return 1 if connection.query(trials.describe, first)["state"] == State.ERROR else 0
