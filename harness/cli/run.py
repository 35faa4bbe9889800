"""`harness run`: an experiment in the foreground. The scheduler does the work, and this follows it."""

import contextlib
import signal
import time
from pathlib import Path

import click

from harness.cli.common import options
from harness.cli.common.connecting import connect
from harness.cli.common.submit_options import TakesACommand, read_submission, start_options
from harness.cli.render.display import PlainDisplay, drop_output_once_it_blocks, open_display
from harness.cli.render.leaderboard import leaderboard
from harness.cli.render.output import DASHBOARD_HINT, notice, table_lines
from harness.cli.render.progress import LEADERS, SearchFollower, TrialFollower
from harness.cli.render.trials import outcome_lines, result_lines
from harness.errors import HarnessError, InputError
from harness.protocol.initial_checkpoint import InitialCheckpoint
from harness.records import BUSY, State
from harness.service import control
from harness.service.connection import Connection
from harness.service.foreground import ForegroundRun, foreground_for
from harness.service.queries import checkpoints, experiments, trials
from harness.service.queries.outcome import shortfall_of
from harness.service.queries.queue import lost_in_a_pause

_PATIENCE_SECONDS = 10  # a Ctrl-C this long after the first stops the waiting, though not the pause


class _Signals:
    def __init__(self, *others: int) -> None:
        self.first: int | None = None
        self.was_repeated = self.gave_up = False
        self._first_at = 0.0
        hang_up = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]  # nohup ignores it.
        for number in (signal.SIGINT, signal.SIGTERM, *hang_up, *others):
            signal.signal(number, self._note)

    def _note(self, number: int, _: object) -> None:
        if self.first is None:
            self.first, self._first_at = number, time.monotonic()
            drop_output_once_it_blocks()
        elif number == signal.SIGINT:
            self.was_repeated = True
            self.gave_up = time.monotonic() - self._first_at > _PATIENCE_SECONDS


@click.command(cls=TakesACommand)
@options.optional_config_file
@options.code_folder
@options.overrides
@options.includes
@click.option("--fresh", is_flag=True, help="Start a new experiment even if this one has been run before.")
@start_options
def run(
    config: Path | None,
    command: list[str],
    code: Path | None,
    overrides: tuple[str, ...],
    includes: tuple[Path, ...],
    fresh: bool,
    start: InitialCheckpoint,
) -> int:
    """Train in the foreground. Ctrl-C pauses, and the same command continues.

    DIR holds the code, and defaults to CONFIG's folder. A COMMAND needs no CONFIG: harness run -- python train.py

    Exits 0 if completed, 1 if any trial failed, 2 on bad input, and 128+n if paused by signal n.
    """
    submitted = read_submission(config, command, code, overrides, start, includes, in_foreground=True)
    foreground = foreground_for(submitted)
    if foreground.is_redundant:
        return 0
    signals, connection = _Signals(*foreground.warning_signals), connect()
    experiment = connection.command(ForegroundRun, submitted, foreground, fresh, notice)
    with contextlib.closing(open_display(experiment.config.searcher.is_a_search)) as display:
        for line in (_opening(experiment), *experiment.notices):
            display.line(line)
        if not experiment.had_completed:
            display.line(DASHBOARD_HINT)
        state = _follow(connection, experiment, display, signals)
        may_be_the_clusters_pause = state is State.PAUSED and signals.first != signal.SIGINT
        was_warned = signals.first in foreground.warning_signals
        if may_be_the_clusters_pause and foreground.requeue_if_interrupted(was_warned, display.line):
            signals.first = signals.first or signal.SIGTERM
    if state is State.COMPLETED:
        experiment.refuse_an_old_result()
    if state in (State.COMPLETED, State.ERROR):
        _print_result(connection, experiment, state)
        return 0
    PlainDisplay().line(_unfinished_line(connection, experiment, state))
    return 128 + signals.first if signals.first else 1


def _opening(experiment: ForegroundRun) -> str:
    if experiment.is_new:
        return f"Created experiment {experiment.id}"
    if experiment.had_completed and not experiment.has_failed_trials:
        return f"This has already run as experiment {experiment.id}. Add --fresh to train it again."
    return f"Continuing experiment {experiment.id}"


def _follow(connection: Connection, experiment: ForegroundRun, display: PlainDisplay, signals: _Signals) -> State:
    """Show the experiment until it comes to rest, and pause it at a signal."""
    kind = SearchFollower if experiment.config.searcher.is_a_search else TrialFollower
    follower, asked_to_pause = kind(connection, experiment.id, display), False
    with experiment.following():
        for state in connection.while_busy(experiment.id):
            warning = experiment.look_after()
            signals.first = signals.first or warning
            if signals.first and not asked_to_pause and state in BUSY:
                asked_to_pause = True
                when = "at the next optimizer step" if experiment.config.entry.trial_class else "when the script can"
                losses = connection.query(lost_in_a_pause, experiment.id)
                with contextlib.suppress(InputError):  # it has just ended
                    connection.command(control.pause, experiment.id)
                display.line("\n".join([*losses, f"Pausing {when}..."]))
            follower.show(state, is_hurried=lambda: signals.first is not None)
            if signals.was_repeated and state in BUSY:
                signals.was_repeated = False
                display.line(f"Still pausing. To end it unsaved: harness experiment kill {experiment.id}")
            if signals.gave_up:
                break
    return state


def _unfinished_line(connection: Connection, experiment: ForegroundRun, state: State) -> str:
    number = experiment.id
    if state in BUSY:
        return f"Experiment {number} will pause when it can. To end it now, unsaved: harness experiment kill {number}"
    if state is not State.PAUSED:
        return f"Experiment {number} is {state}."
    if experiment.config.searcher.is_a_search:
        return f"Experiment {number} is paused. The same command continues it."
    batch = next((checkpoint["batches"] for checkpoint in connection.query(checkpoints.kept, number)), 0)
    if not batch and experiment.config.entry.is_a_command:
        return f"Experiment {number} is paused. The same command starts the script again, in the same working folder."
    return f"Experiment {number} is paused at batch {batch}. The same command continues it."


def _print_result(connection: Connection, experiment: ForegroundRun, state: State) -> None:
    """Print the result, and raise HarnessError if any of it is missing."""
    shortfall = connection.query(shortfall_of, experiment.id, reads_everything=experiment.had_completed)
    lines_of = _search_result if experiment.config.searcher.is_a_search else _trial_result
    PlainDisplay().line("\n".join(lines_of(connection, experiment.id, state)))
    if shortfall:
        raise HarnessError(shortfall)


def _trial_result(connection: Connection, number: int, state: State) -> list[str]:
    (trial,) = connection.query(trials.of_experiment, number)
    if state is State.COMPLETED:
        length = f" after {trial['batches']} batches" if trial["batches"] else ""  # A command may report none.
        return [f"Experiment {number} completed{length}.", *result_lines(connection, trial)]
    latest = trial["latest_checkpoint"]
    message = f"Experiment {number} failed. {trial['message']}"
    if latest and not trial["diverged"] and connection.query(trials.status, trial["id"]).last_outcome == "failed":
        message += f"\nBatch {latest['batches']} is saved, and the same command tries again from there."
    raise HarnessError(message)


def _search_result(connection: Connection, number: int, state: State) -> list[str]:
    if state is State.ERROR:
        raise HarnessError(f"Experiment {number} failed. {outcome_lines(connection, number)[0]}")
    details = connection.query(experiments.describe, number, with_metrics=True)
    count, batches = len(details["trials"]), sum(trial["batches"] for trial in details["trials"])
    return [
        *table_lines(leaderboard(details, connection.query(experiments.config, number), LEADERS)),
        f"Experiment {number} completed after {count} trials and {batches} batches.",
        *outcome_lines(connection, number),
    ]
