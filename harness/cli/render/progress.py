"""What `harness run` shows of an experiment as it goes: one trial's log, or a search's standings."""

import math
import time

from harness.cli.render.display import PlainDisplay
from harness.cli.render.leaderboard import leaderboard
from harness.cli.render.output import table_lines
from harness.cli.render.trials import best_text
from harness.records import ExperimentRecord, State
from harness.service.queries import experiments
from harness.service.queries.logs import LogReader
from harness.store.store import Store

_WAITING = "Waiting for a free slot. `harness queue` shows who holds them."
_SECONDS_BETWEEN_STANDINGS = 1
LEADERS = 10


def _has_to_wait(store: Store, experiment: ExperimentRecord) -> bool:
    taken = {slot for attempt in store.running_attempts() for slot in attempt.slots}
    return (
        experiment.launch.has_slots
        and experiment.launch.free_slots(experiment.config.resources.slots_per_trial, taken) is None
    )


class TrialFollower:
    def __init__(self, store: Store, experiment: ExperimentRecord, display: PlainDisplay) -> None:
        self._store = store
        self._display = display
        (self._trial,) = store.trials(experiment.id)
        self._logs = LogReader(store, [self._trial])
        self._logs.skip_to_end()
        self._said_queued = False

    def show(self, experiment: ExperimentRecord) -> None:
        store, trial = self._store, self._store.trial(self._trial.id)
        for line in self._logs.new_lines():
            self._display.line(line.text)
        state = experiments.shown_state(store, experiment, [trial])
        if state == "QUEUED" and not self._said_queued and _has_to_wait(store, experiment):
            self._said_queued = True
            self._display.line(_WAITING)
        statuses = {"QUEUED": "queued", "RUNNING": "training" if trial.total_batches or trial.batches else "starting"}
        status = statuses.get(state, "stopping")
        self._display.progress(status, experiments.batches_trained(store, trial), trial.total_batches)


class SearchFollower:
    def __init__(self, store: Store, experiment: ExperimentRecord, display: PlainDisplay) -> None:
        self._store = store
        self._display = display
        self._told = {
            (trial.id, trial.state) for trial in store.trials(experiment.id) if trial.state is State.COMPLETED
        }
        self._next_look = -math.inf
        self._said_queued = False

    def show(self, experiment: ExperimentRecord) -> None:
        began = time.monotonic()
        if began < self._next_look and experiment.state is State.ACTIVE:
            return
        details = experiments.experiment_details(self._store, experiment, with_metrics=True)
        self._next_look = time.monotonic() + max(_SECONDS_BETWEEN_STANDINGS, 20 * (time.monotonic() - began))
        if details["state"] == "QUEUED" and not self._said_queued and _has_to_wait(self._store, experiment):
            self._said_queued = True
            self._display.line(_WAITING)
        for trial in (trial for trial in details["trials"] if trial["state"] in (State.COMPLETED, State.ERROR)):
            if (trial["id"], trial["state"]) not in self._told:
                self._told.add((trial["id"], trial["state"]))
                self._tell_of(trial)
        running = sum(trial["state"] == "RUNNING" for trial in details["trials"])
        summary = f"{len(details['trials'])} trials begun, {running} running"
        lines = table_lines(leaderboard(details, experiment.config, LEADERS))
        self._display.standings([*lines, f"{summary}, {details['progress']:.0%} done"])

    def _tell_of(self, trial: experiments.View) -> None:
        if trial["state"] == State.ERROR:
            self._display.line(f"Trial {trial['id']} failed. {trial['message']} See: harness trial logs {trial['id']}")
        else:
            result = trial["message"] or best_text(trial) or "no validation"
            self._display.aside(f"Trial {trial['id']} completed after {trial['batches']} batches: {result}")
