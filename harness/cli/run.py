"""`harness run`: an experiment in the foreground. The scheduler does the work, and this follows it."""

import contextlib
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path

import click

from harness.cli import options
from harness.cli.connecting import connect
from harness.cli.render.display import PlainDisplay, open_display
from harness.cli.render.leaderboard import leaderboard
from harness.cli.render.output import table_lines
from harness.cli.render.progress import LEADERS, SearchFollower, TrialFollower
from harness.cli.render.trials import outcome_lines, result_lines
from harness.cli.submit_options import read_submission, settled_start, start_options
from harness.errors import HarnessError, InputError
from harness.executors.slurm.allocation import Allocation
from harness.executors.slurm.in_allocation import InAllocation
from harness.protocol.initial_checkpoint import InitialCheckpoint
from harness.records import BUSY, ExperimentRecord, State
from harness.service import control
from harness.service.connection import Connection
from harness.service.queries import experiments
from harness.service.queries.outcome import shortfall_of
from harness.service.submit.edits import Edits
from harness.service.submit.submission import find_or_create
from harness.snapshots.code_folder import CodeFolder
from harness.store.store import Store
from harness.text import abbreviate

_PATIENCE_SECONDS = 10  # a Ctrl-C this long after the first stops the waiting, though not the pause


class _Signals:
    def __init__(self, *others: int) -> None:
        self.first: int | None = None
        self.was_repeated = self.gave_up = False
        self._first_at = 0.0
        hang_up = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]  # nohup
        for number in (signal.SIGINT, signal.SIGTERM, *hang_up, *others):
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
@options.includes
@click.option("--fresh", is_flag=True, help="Start a new experiment even if this one has been run before.")
@start_options
def run(
    config: Path,
    code: Path | None,
    overrides: tuple[str, ...],
    includes: tuple[Path, ...],
    fresh: bool,
    start: InitialCheckpoint,
) -> int:
    """Train in the foreground. Ctrl-C pauses, and the same command continues.

    DIR holds the code, and defaults to CONFIG's folder. Exits 0 if completed, 1 if any trial failed, 2 on bad input,
    and 128+n if paused by signal n.
    """
    allocation = Allocation.around_this_process()
    submitted = read_submission(config, code, overrides, start, includes, allocation)
    allocation = allocation if submitted.launch.allocation else None
    if allocation and os.environ.get("SLURM_PROCID", "0") != "0":
        return 0  # under `srun harness run`, the first task starts all ranks
    signals = _Signals(*([signal.SIGUSR1] if allocation else []))
    connection = connect()
    experiment, is_new, notices = find_or_create(connection.store, submitted, fresh, settled_start)
    had_completed = experiment.state is State.COMPLETED
    edited = set() if is_new or allocation else Edits(connection.store, experiment, submitted.code).everything()
    with contextlib.closing(open_display(experiment.config.searcher.is_a_search)) as display:
        for line in (_opening(connection.store, experiment, is_new), *notices):
            display.line(line)
        kind = SearchFollower if experiment.config.searcher.is_a_search else TrialFollower
        follower = kind(connection.store, experiment, display)
        tenant = InAllocation(connection.store, allocation, experiment) if allocation else None

        def show(latest: ExperimentRecord) -> None:
            if tenant is not None:
                tenant.look_after(latest)
                signals.first = signals.first or (signal.SIGUSR1 if tenant.is_out_of_time else None)
            follower.show(latest)

        with control.in_foreground(connection.store, experiment.id, submitted.launch):
            experiment = _follow(connection, experiment.id, show, display, signals)
        is_paused = experiment.state is State.PAUSED and signals.first != signal.SIGINT
        if tenant and is_paused and tenant.requeue_if_interrupted(signals.first == signal.SIGUSR1, display.line):
            signals.first = signals.first or signal.SIGTERM
    if experiment.state is State.COMPLETED:
        _refuse_an_old_result(connection.store, experiment, submitted.code, edited)
    return _conclude(connection.store, experiment, signals, had_completed)


def _opening(store: Store, experiment: ExperimentRecord, is_new: bool) -> str:
    if is_new:
        return f"Created experiment {experiment.id}"
    if experiment.state is State.COMPLETED and all(
        each.state is not State.ERROR for each in store.trials(experiment.id)
    ):
        return f"This has already run as experiment {experiment.id}. Add --fresh to train it again."
    return f"Continuing experiment {experiment.id}"


def _follow(
    connection: Connection,
    number: int,
    show: Callable[[ExperimentRecord], None],
    display: PlainDisplay,
    signals: _Signals,
) -> ExperimentRecord:
    store, asked_to_pause = connection.store, False
    for latest in connection.while_busy(number):
        show(latest)
        if signals.first and not asked_to_pause and latest.state in BUSY:
            asked_to_pause = True
            when = "at the next optimizer step" if latest.config.entry.trial_class else "when the script can"
            display.line(f"Pausing {when}...")
            with contextlib.suppress(InputError):  # it has just ended
                control.pause(store, latest.id)
        if signals.was_repeated and latest.state in BUSY:
            signals.was_repeated = False
            display.line(f"Still pausing. To end it unsaved: harness experiment kill {latest.id}")
        if signals.gave_up:
            break
    return latest


def _refuse_an_old_result(
    store: Store, experiment: ExperimentRecord, code: CodeFolder, edited_before: set[str]
) -> None:
    """A trial that was continued may only now have read a file that was edited while it was paused."""
    if edited_before and (files := sorted(edited_before.intersection(Edits(store, experiment, code).that_count()))):
        raise HarnessError(
            f"Experiment {experiment.id} completed, but it read {abbreviate(files)} as that was before your edit. "
            "The same command now starts a new one."
        )


def _conclude(store: Store, experiment: ExperimentRecord, signals: _Signals, had_completed: bool) -> int:
    say, number = PlainDisplay().line, experiment.id
    if experiment.state in (State.COMPLETED, State.ERROR):
        shortfall = shortfall_of(store, experiment, reads_everything=had_completed)
        say("\n".join((_search_ending if experiment.config.searcher.is_a_search else _trial_ending)(store, experiment)))
        if shortfall:
            raise HarnessError(shortfall)
        return 0
    if experiment.state is State.PAUSED:
        batch = next((checkpoint.batches for checkpoint in store.experiments_checkpoints(number)), 0)
        where = "" if experiment.config.searcher.is_a_search else f" at batch {batch}"
        say(f"Experiment {number} is paused{where}. The same command continues it.")
    elif experiment.state in BUSY:
        say(f"Experiment {number} will pause when it can. To end it now, unsaved: harness experiment kill {number}")
    else:
        say(f"Experiment {number} is {experiment.state}.")
    return 128 + signals.first if signals.first else 1


def _trial_ending(store: Store, experiment: ExperimentRecord) -> list[str]:
    (trial,) = experiments.experiment_details(store, experiment, with_metrics=False)["trials"]
    if experiment.state is State.COMPLETED:
        return [f"Experiment {experiment.id} completed after {trial['batches']} batches.", *result_lines(trial)]
    latest = trial["latest_checkpoint"]
    may_help = latest and store.attempts(trial["id"])[-1].outcome == "failed"
    saved = f"\nBatch {latest['batches']} is saved, and the same command tries again from there." if may_help else ""
    raise HarnessError(f"Experiment {experiment.id} failed. {trial['message']}{saved}")


def _search_ending(store: Store, experiment: ExperimentRecord) -> list[str]:
    details = experiments.experiment_details(store, experiment, with_metrics=True)
    if experiment.state is State.ERROR:
        raise HarnessError(f"Experiment {experiment.id} failed. {outcome_lines(store, experiment)[0]}")
    trials, batches = len(details["trials"]), sum(trial["batches"] for trial in details["trials"])
    return [
        *table_lines(leaderboard(details, experiment.config, LEADERS)),
        f"Experiment {experiment.id} completed after {trials} trials and {batches} batches.",
        *outcome_lines(store, experiment),
    ]
