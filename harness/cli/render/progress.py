"""What `harness run` shows of an experiment as it goes: one trial's log, or a search's standings."""

import math
import time
from collections.abc import Callable

from harness.cli.render.display import PlainDisplay
from harness.cli.render.leaderboard import leaderboard
from harness.cli.render.output import table_lines
from harness.cli.render.trials import best_text
from harness.records import BUSY, State
from harness.service.connection import Reader
from harness.service.queries import experiments, trials
from harness.service.queries.logs.reader import LogReader
from harness.service.queries.queue import lacks_free_slots
from harness.service.queries.views import TrialView

_WAITING = "Waiting for a free slot. `harness queue` shows who holds them."
_SECONDS_BETWEEN_STANDINGS = 1
_SECONDS_OF_LOG_AT_ONCE = 0.5
_MOST_BYTES_IN_A_HURRY = 1 << 14
LEADERS = 10


class _Follower:
    def __init__(self, reader: Reader, experiment_id: int, display: PlainDisplay) -> None:
        self._reader, self._experiment_id, self._display = reader, experiment_id, display
        self._said_queued = False
        self._said_cause: str | None = None
        self._last_logged = ""

    def _say_if_waiting(self, state: str) -> None:
        cause = self._reader.query(experiments.waiting_for, self._experiment_id)
        if cause and cause != self._said_cause and cause not in self._last_logged:
            self._display.line(f"Waiting. {cause}")
        self._said_cause = cause
        if state == "QUEUED" and not self._said_queued and self._reader.query(lacks_free_slots, self._experiment_id):
            self._said_queued = True
            self._display.line(_WAITING)


class TrialFollower(_Follower):
    def __init__(self, reader: Reader, experiment_id: int, display: PlainDisplay) -> None:
        super().__init__(reader, experiment_id, display)
        (self._trial_id,) = reader.query(trials.ids, experiment_id)
        self._logs = reader.query(LogReader, experiment_id, self._trial_id)
        self._logs.skip_to_end()
        self._said_skipped = False

    def show(self, state: State, is_hurried: Callable[[], bool]) -> None:
        """Show what is new. A trial may print faster than anyone reads, so the caller's other work comes in between."""
        deadline, was_hurried = time.monotonic() + _SECONDS_OF_LOG_AT_ONCE, is_hurried()
        if was_hurried and self._logs.skip_to_end(unless_within=_MOST_BYTES_IN_A_HURRY) and not self._said_skipped:
            self._said_skipped = True
            self._display.line(f"Some of the log is left out here. For all of it: harness trial logs {self._trial_id}")
        for line in self._logs.new_lines():
            self._display.line(line.text)
            self._last_logged = line.text
            if is_hurried() != was_hurried or (state in BUSY and time.monotonic() > deadline):
                break
        trial = self._reader.query(trials.status, self._trial_id)
        self._say_if_waiting(trial.state)
        words = {"QUEUED": "queued", "RUNNING": "training" if trial.total_batches or trial.batches else "starting"}
        self._display.progress(words.get(trial.state, "stopping"), trial.batches, trial.total_batches)


class SearchFollower(_Follower):
    def __init__(self, reader: Reader, experiment_id: int, display: PlainDisplay) -> None:
        super().__init__(reader, experiment_id, display)
        self._config = reader.query(experiments.config, experiment_id)
        earlier = reader.query(trials.of_experiment, experiment_id)
        self._told = {(trial["id"], trial["state"]) for trial in earlier if trial["state"] == State.COMPLETED}
        self._next_look = -math.inf

    def show(self, state: State, is_hurried: Callable[[], bool]) -> None:
        began = time.monotonic()
        if began < self._next_look and state is State.ACTIVE:
            return
        details = self._reader.query(experiments.describe, self._experiment_id, with_metrics=True)
        self._next_look = time.monotonic() + max(_SECONDS_BETWEEN_STANDINGS, 20 * (time.monotonic() - began))
        self._say_if_waiting(details["state"])
        for trial in details["trials"]:
            if trial["state"] in (State.COMPLETED, State.ERROR) and (trial["id"], trial["state"]) not in self._told:
                self._told.add((trial["id"], trial["state"]))
                self._tell_of(trial)
        running = sum(trial["state"] == "RUNNING" for trial in details["trials"])
        summary = f"{len(details['trials'])} trials begun, {running} running"
        lines = table_lines(leaderboard(details, self._config, LEADERS))
        self._display.standings([*lines, f"{summary}, {details['progress']:.0%} done"])

    def _tell_of(self, trial: TrialView) -> None:
        first_line = (trial["message"] or "").partition("\n")[0]
        if trial["diverged"]:
            self._display.line(f"Trial {trial['id']} ranks last. {first_line}")
        elif trial["state"] == State.ERROR:
            self._display.line(f"Trial {trial['id']} failed. {first_line} See: harness trial logs {trial['id']}")
        else:
            result = trial["message"] or best_text(trial) or "no validation"
            self._display.aside(f"Trial {trial['id']} completed after {trial['batches']} batches: {result}")
