"""Follows the running attempts: takes in their events, stops them on request, and records their ends."""

import contextlib
import math
import sqlite3
import time
import traceback
from collections.abc import Iterator, Mapping

from harness.executors.base import Executor
from harness.policy.lifecycle import Action, allows
from harness.protocol.attempt_folder import AttemptFolder
from harness.records import AttemptRecord, ExperimentRecord, TrialRecord
from harness.scheduler.attempts.end import end_attempt
from harness.scheduler.attempts.ingest import ingest
from harness.scheduler.attempts.leftovers import clear_leftovers
from harness.scheduler.launch_variables import forget_shell_variables
from harness.scheduler.notifications import Notifier
from harness.scheduler.outages import is_the_homes_trouble
from harness.store.database import timestamp
from harness.store.store import Store
from harness.system.disks import OUT_OF_REACH

_LINGER_SECONDS = 30  # for a worker's exit handlers, once it has reported its outcome
_LINGER_ADVICE = "Stop the trial's threads in on_trial_shutdown, or make them daemons."
_SECONDS_FOR_THE_DISK = 600
_SECONDS_TO_DIE = 10  # A process that is stuck in a driver or on a lost disk ignores SIGKILL.


class AttemptWatch:
    def __init__(self, store: Store, executors: Mapping[str, Executor], notifier: Notifier) -> None:
        self._notifier = notifier
        self._store = store
        self._executors = executors
        self._reported_end_at: dict[int, float] = {}
        self._unreadable_since: dict[tuple[str, int], float] = {}
        self._asked_to_stop: set[int] = set()
        self._killed_at: dict[int, float] = {}
        self.outages: dict[int, str] = {}  # why running trials wait for their storage, by their ids

    def watch(self, attempt: AttemptRecord) -> None:
        with self.failing_only(self._store.trial(attempt.trial_id)), self.riding_out_the_disk(attempt):
            executor, folder = self._executors[attempt.executor], self._store.folder_of(attempt)
            if not executor.is_due(folder):
                return
            # This is asked first, so that a dead worker's last events are read.
            alive = executor.is_alive(folder) and not self._give_up_if_unkillable(attempt, folder)
            ingest(self._store, attempt, folder)
            if alive:
                executor.sample_usage(folder, attempt.slots)
            self.outages.pop(attempt.trial_id, None)
            if alive and (cause := folder.read_outage()):
                self.outages[attempt.trial_id] = cause
            if not alive:
                self._end(self._store.attempts(attempt.trial_id)[-1], folder)
            elif attempt.outcome is not None and not executor.runs_jobs:
                self._kill_if_lingering(attempt, folder)
            elif attempt.asked_to_stop_at is not None:
                self._enforce_stop(attempt, folder, attempt.asked_to_stop_at)

    def ask_to_stop(self, attempt: AttemptRecord, note: str | None = None) -> None:
        if attempt.asked_to_stop_at is None:
            self._store.update(attempt, asked_to_stop_at=time.time())
            with contextlib.suppress(OSError):
                folder = self._store.folder_of(attempt)
                self._executors[attempt.executor].ask_to_stop(folder)
                if note:
                    folder.note(note)

    def kill(self, attempt: AttemptRecord) -> None:
        self._killed_at.setdefault(attempt.id, time.monotonic())
        self._executors[attempt.executor].kill(self._store.folder_of(attempt))

    def _give_up_if_unkillable(self, attempt: AttemptRecord, folder: AttemptFolder) -> bool:
        if time.monotonic() - self._killed_at.get(attempt.id, math.inf) < _SECONDS_TO_DIE:
            return False
        folder.fence()
        folder.note(f"The worker is still there {_SECONDS_TO_DIE} seconds after it was killed, and is given up.")
        return True

    def kill_all(self) -> None:
        for attempt in self._store.running_attempts():
            self.kill(attempt)
            self._executors[attempt.executor].is_alive(self._store.folder_of(attempt))  # This cancels a batch job.

    @contextlib.contextmanager
    def failing_only(self, record: ExperimentRecord | TrialRecord) -> Iterator[None]:
        """Fail the trial or the experiment if the block raises. Otherwise the error would recur and stop the rest."""
        try:
            yield
        except Exception as error:
            if isinstance(error, sqlite3.OperationalError) or is_the_homes_trouble(error, self._store.home):
                raise
            traceback.print_exc()
            kind = "trial" if isinstance(record, TrialRecord) else "experiment"
            message = f"The scheduler could not handle this {kind}: {error!r}. See {self._store.home.scheduler_log}."
            if isinstance(record, TrialRecord):
                with self._store.transaction():
                    self._fail_trial(self._store.trial(record.id), message)
            else:
                self.fail_experiment(record.id, message)

    def _fail_trial(self, trial: TrialRecord, message: str) -> None:
        self.outages.pop(trial.id, None)
        for attempt in self._store.attempts(trial.id):
            if attempt.is_running:
                with contextlib.suppress(Exception):  # as the executor may be what failed
                    self.kill(attempt)
                self._store.update(attempt, is_running=False, outcome="broken", message=message, ended_at=timestamp())
        if allows(trial, Action.FAIL):
            self._store.transition(trial, Action.FAIL, message=message)

    def fail_experiment(self, experiment_id: int, message: str) -> None:
        with self._store.transaction():
            experiment = self._store.experiment(experiment_id)
            for trial in self._store.trials(experiment_id):
                self._fail_trial(trial, message)
            if not allows(experiment, Action.FAIL):
                return
            self._store.transition(experiment, Action.FAIL)
            forget_shell_variables(self._store)
        self._notifier.tell_of_end(experiment)

    @contextlib.contextmanager
    def riding_out_the_disk(self, record: AttemptRecord | ExperimentRecord) -> Iterator[None]:
        """Ignore a network disk's passing errors for a while, since the job trains on through them."""
        try:
            yield
        except OSError as error:
            since = self._unreadable_since.setdefault((record.table, record.id), time.monotonic())
            if error.errno not in OUT_OF_REACH or time.monotonic() - since > _SECONDS_FOR_THE_DISK:
                raise
        else:
            self._unreadable_since.pop((record.table, record.id), None)

    def _end(self, attempt: AttemptRecord, folder: AttemptFolder) -> None:
        self._store.check_is_still_there()  # In a home that has gone away, every worker looks dead.
        self._reported_end_at.pop(attempt.id, None)
        self._killed_at.pop(attempt.id, None)
        self._asked_to_stop.discard(attempt.id)
        exit_ = self._executors[attempt.executor].clean_up(folder, attempt)
        if not exit_.has_successor:  # A successor may be saving a checkpoint, which would look like a leftover.
            clear_leftovers(self._store, attempt, folder)
        if note := end_attempt(self._store, attempt, exit_):
            with contextlib.suppress(OSError):
                folder.note(note)

    def _kill_if_lingering(self, attempt: AttemptRecord, folder: AttemptFolder) -> None:
        since = self._reported_end_at.setdefault(attempt.id, time.monotonic())
        if time.monotonic() - since > _LINGER_SECONDS:
            self._reported_end_at[attempt.id] = time.monotonic()
            with contextlib.suppress(OSError):
                folder.note(f"The worker is killed, {_LINGER_SECONDS} seconds after its end. {_LINGER_ADVICE}")
            self.kill(attempt)

    def _enforce_stop(self, attempt: AttemptRecord, folder: AttemptFolder, asked_at: float) -> None:
        if attempt.id not in self._asked_to_stop:  # an earlier scheduler may have died before it could ask
            self._asked_to_stop.add(attempt.id)
            self._executors[attempt.executor].ask_to_stop(folder)
        timeout = self._store.experiment_of(attempt.trial_id).config.preemption_timeout
        if time.time() - asked_at > timeout:
            message = f"The trial had not stopped after preemption_timeout ({timeout:g} seconds), so it was killed."
            self._store.update(attempt, outcome="paused", message=message)
            self.kill(attempt)
