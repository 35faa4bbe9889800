"""`harness run`: an experiment in the foreground. The scheduler does the work, and this follows it."""

import contextlib
import signal
import time
from pathlib import Path

import click

from harness.attempt.start import Start
from harness.cli import options
from harness.cli.connection import Connection
from harness.cli.describing import result_lines
from harness.cli.display import PlainDisplay, open_display
from harness.cli.starting_point import settled_start, start_options
from harness.errors import HarnessError, InputError
from harness.scheduler import control, views
from harness.scheduler.logs import LogReader
from harness.scheduler.store.records import BUSY, ExperimentRecord, State
from harness.scheduler.submission import find_or_create, read_submission

_PATIENCE_SECONDS = 10  # a Ctrl-C this long after the first stops the waiting, though not the pause


class _Signals:
    def __init__(self) -> None:
        self.first: int | None = None
        self.was_repeated = self.gave_up = False
        self._first_at = 0.0
        hang_up = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]  # nohup
        for number in (signal.SIGINT, signal.SIGTERM, *hang_up):
            signal.signal(number, self._note)

    def _note(self, number: int, _: object) -> None:
        if self.first is None:
            self.first, self._first_at = number, time.monotonic()
        elif number == signal.SIGINT:
            self.was_repeated = True
            self.gave_up = time.monotonic() - self._first_at > _PATIENCE_SECONDS


@click.command()
@options.config_file
@options.code_folder
@options.overrides
@click.option("--fresh", is_flag=True, help="Start a new experiment even if this one has been run before.")
@start_options
def run(config: Path, code: Path | None, overrides: tuple[str, ...], fresh: bool, start: Start) -> int:
    """Train in the foreground. Ctrl-C pauses, and the same command continues.

    DIR holds the code, and defaults to CONFIG's folder. Exits 0 if completed, 1 if failed, 2 on bad input,
    and 128+n if paused by signal n.
    """
    submitted = read_submission(config, code, overrides, start)
    signals = _Signals()
    connection = Connection()
    experiment, is_new, notices = find_or_create(connection.store, submitted, fresh, settled_start)
    with contextlib.closing(open_display()) as display:
        for line in (_opening(experiment, is_new), *notices):
            display.line(line)
        follower = _Follower(connection, experiment.id, display)
        with control.in_foreground(connection.store, experiment.id, submitted.launch):
            experiment = follower.follow(signals)
    return _conclude(connection, experiment, signals)


def _opening(experiment: ExperimentRecord, is_new: bool) -> str:
    if is_new:
        return f"Created experiment {experiment.id}"
    if experiment.state is State.COMPLETED:
        return f"This has already run as experiment {experiment.id}. Add --fresh to train it again."
    return f"Continuing experiment {experiment.id}"


class _Follower:
    def __init__(self, connection: Connection, experiment_id: int, display: PlainDisplay) -> None:
        self._connection = connection
        self._store = connection.store
        self._experiment_id = experiment_id
        self._display = display
        (self._trial,) = self._store.trials(experiment_id)
        self._logs = LogReader(self._store, [self._trial])
        self._logs.skip_to_end()
        self._said_queued = False

    def follow(self, signals: _Signals) -> ExperimentRecord:
        asked_to_pause = False
        for experiment in self._connection.while_busy(self._experiment_id):
            self._show(experiment)
            if signals.first and not asked_to_pause and experiment.state in BUSY:
                asked_to_pause = True
                self._display.line("Pausing at the next optimizer step...")
                with contextlib.suppress(InputError):  # it has just ended
                    control.pause(self._store, experiment.id)
            if signals.was_repeated and experiment.state in BUSY:
                signals.was_repeated = False
                self._display.line(f"Still pausing. To end it unsaved: harness experiment kill {experiment.id}")
            if signals.gave_up:
                break
        return experiment

    def _show(self, experiment: ExperimentRecord) -> None:
        store, trial = self._store, self._store.trial(self._trial.id)
        for line in self._logs.new_lines():
            self._display.line(line.text)
        state = views.shown_state(store, experiment, [trial])
        if state == "QUEUED" and not self._said_queued and store.free_slots_for(experiment) is None:
            self._said_queued = True
            self._display.line("Waiting for a free slot. `harness experiment list` shows what is running.")
        status = {"QUEUED": "queued", "RUNNING": "training" if trial.total_batches else "starting"}.get(
            state, "stopping"
        )
        self._display.progress(status, views.batches_trained(store, trial), trial.total_batches)


def _conclude(connection: Connection, experiment: ExperimentRecord, signals: _Signals) -> int:
    say, number = PlainDisplay().line, experiment.id
    (trial,) = views.experiment_details(connection.store, experiment, with_metrics=False)["trials"]
    latest = trial["latest_checkpoint"]
    if experiment.state is State.ERROR:
        may_help = latest and connection.store.attempts(trial["id"])[-1].outcome == "failed"
        saved = (
            f"\nBatch {latest['batches']} is saved, and the same command tries again from there." if may_help else ""
        )
        raise HarnessError(f"Experiment {number} failed. {trial['message']}{saved}")
    if experiment.state is State.COMPLETED:
        say("\n".join([f"Experiment {number} completed after {trial['batches']} batches.", *result_lines(trial)]))
        return 0
    if experiment.state is State.PAUSED:
        batch = latest["batches"] if latest else 0
        say(f"Experiment {number} is paused at batch {batch}. The same command continues it.")
    elif experiment.state in BUSY:
        say(f"Experiment {number} will pause when it can. To end it now, unsaved: harness experiment kill {number}")
    else:
        say(f"Experiment {number} is {experiment.state}.")
    return 128 + signals.first if signals.first else 1
