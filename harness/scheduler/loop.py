"""The scheduler: moves the machine towards what the store asks for. It keeps nothing that a crash would lose."""

import contextlib
import sqlite3
import time
import traceback
from collections.abc import Iterator

from harness.attempt.folder import AttemptFolder
from harness.locks import is_held
from harness.scheduler.ending import end_attempt
from harness.scheduler.executors.local import LocalExecutor
from harness.scheduler.ingest import ingest
from harness.scheduler.starting import start_attempt
from harness.scheduler.store.database import now
from harness.scheduler.store.records import AttemptRecord, CheckpointState, ExperimentRecord, State
from harness.scheduler.store.store import Store

_TICK_SECONDS = 0.05
_LINGER_SECONDS = 30  # for a worker's exit handlers, once it has reported its outcome


class Scheduler:
    def __init__(self, store: Store, executor: LocalExecutor) -> None:
        self._store = store
        self._executor = executor
        self._reported_end_at: dict[int, float] = {}

    def run_until_idle(self) -> None:
        while True:
            self._tick()
            if not self._store.has_work():
                return
            time.sleep(_TICK_SECONDS)

    def _tick(self) -> None:
        for attempt in self._store.running_attempts():
            with self._failing_only(attempt.trial_id):
                self._watch(attempt)
        self._delete_checkpoints()
        for experiment in self._store.busy_experiments():
            self._advance(experiment)

    @contextlib.contextmanager
    def _failing_only(self, trial_id: int) -> Iterator[None]:
        """What cannot be handled for one trial would recur on every tick, and must not stop the others."""
        try:
            yield
        except sqlite3.OperationalError:
            raise  # the database itself is in trouble
        except Exception as error:
            traceback.print_exc()
            message = f"The scheduler could not handle this trial: {error!r}. See {self._store.home.scheduler_log}."
            for attempt in (attempt for attempt in self._store.attempts(trial_id) if attempt.is_running):
                self._executor.kill(self._folder(attempt))
                self._store.update(attempt, is_running=False, outcome="broken", message=message)
            self._store.update(self._store.trial(trial_id), state=State.ERROR, message=message)

    def _folder(self, attempt: AttemptRecord) -> AttemptFolder:
        trial = self._store.trial(attempt.trial_id)
        return self._store.home.attempt(trial.experiment_id, trial.id, attempt.number)

    def _watch(self, attempt: AttemptRecord) -> None:
        store, folder = self._store, self._folder(attempt)
        alive = self._executor.is_alive(folder)  # asked first, so that a dead worker's last events are read
        ingest(store, attempt, folder)
        if alive:
            if attempt.outcome is not None:
                since = self._reported_end_at.setdefault(attempt.id, time.monotonic())
                if time.monotonic() - since > _LINGER_SECONDS:
                    self._executor.kill(folder)
            return
        self._reported_end_at.pop(attempt.id, None)
        exit_ = self._executor.clean_up(folder)
        on_disk = (CheckpointState.COMPLETED, CheckpointState.DAMAGED)
        recorded = [checkpoint.uuid for state in on_disk for checkpoint in store.checkpoints(attempt.trial_id, state)]
        with contextlib.suppress(OSError):  # storage that is out of reach must not stop other trials
            store.storage_of(attempt).sweep(keep=recorded)
        if note := end_attempt(store, store.attempts(attempt.trial_id)[-1], exit_):
            with contextlib.suppress(OSError):
                folder.note(note)

    def _delete_checkpoints(self) -> None:
        for checkpoint in self._store.checkpoints_being_deleted():
            try:
                self._store.storage_of(checkpoint).delete(checkpoint.uuid)
                state = CheckpointState.DELETED
            except OSError:
                state = CheckpointState.COMPLETED  # still there, so retention will try again
            self._store.update(checkpoint, state=state)

    def _advance(self, experiment: ExperimentRecord) -> None:
        store = self._store
        if experiment.state is State.ACTIVE and experiment.in_foreground and self._pause_if_abandoned(experiment.id):
            return
        unfinished = {trial.id: trial for trial in store.trials(experiment.id) if trial.state is State.ACTIVE}
        running = [attempt for attempt in store.running_attempts() if attempt.trial_id in unfinished]
        if experiment.state is State.ACTIVE and unfinished:
            for trial_id in unfinished.keys() - {attempt.trial_id for attempt in running}:
                if (slots := store.free_slots_for(experiment)) is not None:
                    with self._failing_only(trial_id):
                        start_attempt(store, self._executor, unfinished[trial_id], slots)
        elif not running:
            self._settle(experiment)
        else:
            stop = self._executor.kill if experiment.state is State.STOPPING_KILLED else AttemptFolder.request_stop
            for attempt in running:
                stop(self._folder(attempt))

    def _pause_if_abandoned(self, experiment_id: int) -> bool:
        """A foreground experiment whose `harness run` was killed must not train on unseen."""
        followers = self._store.home.followers_lock(experiment_id)
        if is_held(followers):
            return False
        with self._store.transaction():  # asked again, since a command may have got in first
            experiment = self._store.experiment(experiment_id)
            if experiment.state is State.ACTIVE and experiment.in_foreground and not is_held(followers):
                self._store.update(experiment, state=State.STOPPING_PAUSED)
        return True

    def _settle(self, experiment: ExperimentRecord) -> None:
        """Give an experiment with no worker left its resting state."""
        store = self._store
        with store.transaction():
            if store.experiment(experiment.id).state is not experiment.state:
                return  # a command got in first
            trials = store.trials(experiment.id)
            unfinished = [trial for trial in trials if trial.state is State.ACTIVE]
            if not unfinished:
                state = State.ERROR if all(trial.state is State.ERROR for trial in trials) else State.COMPLETED
                store.update(experiment, state=state, ended_at=now())
            elif experiment.state is State.STOPPING_PAUSED:
                store.update(experiment, state=State.PAUSED)
            else:
                for trial in unfinished:
                    store.update(trial, state=State.CANCELED)
                store.update(experiment, state=State.CANCELED, ended_at=now())
