"""What `harness run` shows of an experiment as it goes: one trial's log, or a search's standings."""

import math
import time

from harness.cli.render.display import PlainDisplay
from harness.cli.render.leaderboard import leaderboard
from harness.cli.render.output import table_lines
from harness.cli.render.trials import best_text
from harness.records import State
from harness.service.connection import Reader
from harness.service.queries import experiments, trials
from harness.service.queries.logs import LogReader
from harness.service.queries.queue import lacks_free_slots
from harness.service.queries.views import TrialView

_WAITING = "Waiting for a free slot. `harness queue` shows who holds them."
_SECONDS_BETWEEN_STANDINGS = 1
LEADERS = 10


class _Follower:
    def __init__(self, reader: Reader, experiment_id: int, display: PlainDisplay) -> None:
        self._reader, self._experiment_id, self._display = reader, experiment_id, display
        self._said_queued = False

    def _say_if_waiting(self, state: str) -> None:
        if state == "QUEUED" and not self._said_queued and self._reader.query(lacks_free_slots, self._experiment_id):
            self._said_queued = True
            self._display.line(_WAITING)


class TrialFollower(_Follower):
    def __init__(self, reader: Reader, experiment_id: int, display: PlainDisplay) -> None:
        super().__init__(reader, experiment_id, display)
        (self._trial_id,) = reader.query(trials.ids, experiment_id)
        self._logs = reader.query(LogReader, experiment_id, self._trial_id)
        self._logs.skip_to_end()

    def show(self, state: State) -> None:
        for line in self._logs.new_lines():
            self._display.line(line.text)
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

    def show(self, state: State) -> None:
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
        if trial["state"] == State.ERROR:
            self._display.line(f"Trial {trial['id']} failed. {trial['message']} See: harness trial logs {trial['id']}")
        else:
            result = trial["message"] or best_text(trial) or "no validation"
            self._display.aside(f"Trial {trial['id']} completed after {trial['batches']} batches: {result}")
