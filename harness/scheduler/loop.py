"""The scheduler: moves the machine towards what the store asks for. It keeps nothing that a crash would lose."""

import contextlib
import errno
import sqlite3
import time
import traceback
from collections.abc import Iterator

from harness.errors import InputError
from harness.executors.local.executor import LocalExecutor
from harness.executors.registry import Executors
from harness.executors.slurm.executor import SlurmExecutor
from harness.locks import is_held
from harness.policy.allotment import allot
from harness.policy.demand import Demand, demand_of
from harness.policy.retention import apply_retention
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.spec import DryRun
from harness.records import AttemptRecord, ExperimentRecord, State
from harness.scheduler.attempt_end import end_attempt
from harness.scheduler.attempt_start import start_attempt
from harness.scheduler.checkpoint_gc import CheckpointCollector
from harness.scheduler.ingest import ingest
from harness.scheduler.leftovers import clear_leftovers
from harness.scheduler.search_history import History
from harness.scheduler.searches import create_trial, decide
from harness.store.database import now
from harness.store.store import Store

_TICK_SECONDS = 0.05
_LINGER_SECONDS = 30  # for a worker's exit handlers, once it has reported its outcome
_LINGER_ADVICE = "Stop the trial's threads in on_trial_shutdown, or make them daemons."
_SECONDS_FOR_THE_DISK = 600
_PASSING_ERRORS = (errno.ESTALE, errno.EIO, errno.ETIMEDOUT, errno.ENOTCONN)


class Scheduler:
    def __init__(self, store: Store, local: LocalExecutor, dry_run: DryRun | None = None) -> None:
        self._store = store
        self._executors = Executors(local, SlurmExecutor(store))
        self._rehearsal = dry_run
        self._reported_end_at: dict[int, float] = {}
        self._unreadable_since: dict[int, float] = {}
        self._asked_to_stop: set[int] = set()
        self._histories: dict[int, History] = {}
        self._janitor = CheckpointCollector(store)
        self._planned_on: tuple[int, int] | None = None

    def run_until_idle(self) -> None:
        has_caught_up = False
        while True:
            self.tick()
            if not (self._executors.slurm.flush() or self._store.has_work() or self._janitor.is_busy):
                self._janitor.stop()
                self._executors.slurm.close()
                return
            if (
                not has_caught_up
                and self._planned_on == self._store.stamp()
                and self._executors.slurm.has_heard_of_all()
            ):
                has_caught_up = True
                self._store.home.caught_up_mark.touch()
            self._executors.wait(_TICK_SECONDS)

    def kill_all(self) -> None:
        for attempt in self._store.running_attempts():
            self._executors.kill(folder := self._folder(attempt))
            self._executors.is_alive(folder)  # which has a job cancelled
        while self._executors.slurm.flush():
            time.sleep(_TICK_SECONDS)
        self._executors.slurm.close()

    def tick(self) -> None:
        store = self._store
        store.check_is_still_there()
        for attempt in store.running_attempts():
            with self._failing_only(attempt.trial_id), self._riding_out_the_disk(attempt):
                self._watch(attempt)
        for experiment in store.busy_experiments():
            if experiment.state is State.ACTIVE and experiment.in_foreground:
                self._pause_if_abandoned(experiment.id)
        if self._planned_on != (stamp := store.stamp()):  # plans follow from the store alone
            self._planned_on = stamp
            busy = store.busy_experiments()
            self._histories = {each.id: self._histories.get(each.id) or History(store) for each in busy}
            demands = {experiment.id: self._advance(experiment) for experiment in busy}
            self._share_slots({number: demand for number, demand in demands.items() if demand is not None})
        self._janitor.tidy()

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
                self._executors.kill(self._folder(attempt))
                self._store.update(attempt, is_running=False, outcome="broken", message=message)
            self._store.update(self._store.trial(trial_id), state=State.ERROR, message=message)

    @contextlib.contextmanager
    def _riding_out_the_disk(self, attempt: AttemptRecord) -> Iterator[None]:
        """A network's disk has errors that pass, and the job trains on through them."""
        try:
            yield
        except OSError as error:
            since = self._unreadable_since.setdefault(attempt.id, time.monotonic())
            if error.errno not in _PASSING_ERRORS or time.monotonic() - since > _SECONDS_FOR_THE_DISK:
                raise
        else:
            self._unreadable_since.pop(attempt.id, None)

    def _folder(self, attempt: AttemptRecord) -> AttemptFolder:
        trial = self._store.trial(attempt.trial_id)
        return self._store.home.attempt(trial.experiment_id, trial.id, attempt.number)

    def _watch(self, attempt: AttemptRecord) -> None:
        store, folder = self._store, self._folder(attempt)
        is_a_job = self._executors.slurm.has(folder)  # which may wait in the queue once it has an outcome
        if is_a_job and not self._executors.slurm.is_due(folder):
            return
        alive = self._executors.is_alive(folder)  # asked first, so that a dead worker's last events are read
        ingest(store, attempt, folder)
        if not alive:
            self._end(store.attempts(attempt.trial_id)[-1], folder)
        elif attempt.outcome is not None and not is_a_job:
            since = self._reported_end_at.setdefault(attempt.id, time.monotonic())
            if time.monotonic() - since > _LINGER_SECONDS:
                self._reported_end_at[attempt.id] = time.monotonic()
                with contextlib.suppress(OSError):
                    folder.note(f"The worker is killed, {_LINGER_SECONDS} seconds after its end. {_LINGER_ADVICE}")
                self._executors.kill(folder)
        elif attempt.asked_to_stop_at is not None:
            self._enforce_stop(attempt, folder)

    def _end(self, attempt: AttemptRecord, folder: AttemptFolder) -> None:
        store = self._store
        self._reported_end_at.pop(attempt.id, None)
        self._asked_to_stop.discard(attempt.id)
        exit_ = self._executors.clean_up(folder, attempt)
        if not exit_.has_successor:  # which may be saving
            clear_leftovers(store, attempt, folder)
        if note := end_attempt(store, attempt, exit_):
            with contextlib.suppress(OSError):
                folder.note(note)

    def _advance(self, experiment: ExperimentRecord) -> Demand | None:
        """Returns what it wants of the slots."""
        store = self._store
        progress = decide(store, experiment, self._histories[experiment.id])
        trials = {trial.id: trial for trial in progress.trials}
        running = [attempt for attempt in store.running_attempts() if attempt.trial_id in trials]
        for attempt in running:
            if trials[attempt.trial_id].state is not State.ACTIVE:
                self._executors.kill(self._folder(attempt))
            with contextlib.suppress(OSError):  # unanswered, the trial pauses
                self._folder(attempt).write_verdict(*progress.standing(trials[attempt.trial_id]))
        has_work = any(progress.left_to_create()) or progress.has_unfinished_trials
        if experiment.state is State.ACTIVE and has_work:
            return demand_of(experiment, progress, running) if experiment.launch.can_start_here else None
        if not running:
            self._settle(experiment, has_work)
        for attempt in running:
            if experiment.state is State.STOPPING_KILLED:
                self._executors.kill(self._folder(attempt))
            else:
                self._ask_to_stop(attempt)
        return None

    def _share_slots(self, demands: dict[int, Demand]) -> None:
        store = self._store
        running = {attempt.id: attempt for attempt in store.running_attempts()}
        taken = {slot for attempt in running.values() for slot in attempt.slots}
        allotment = allot([demand.claim for demand in demands.values()], taken)
        for attempt_id, winner in allotment.pauses.items():
            why = "to keep to the experiment's limits" if winner is None else f"to make room for experiment {winner}"
            self._ask_to_stop(running[attempt_id], f"Pausing {why}. It resumes by itself, and spends no restart.")
        for experiment_id, slots in allotment.starts:
            trial = demands[experiment_id].next_up.pop(0)
            with contextlib.suppress(InputError):  # a command has removed the experiment
                trial = create_trial(store, store.experiment(experiment_id), trial) if isinstance(trial, int) else trial
                with self._failing_only(trial.id):
                    start_attempt(store, self._executors, trial, slots, self._rehearsal)

    def _ask_to_stop(self, attempt: AttemptRecord, note: str | None = None) -> None:
        if attempt.asked_to_stop_at is None:
            self._store.update(attempt, asked_to_stop_at=time.time())
            with contextlib.suppress(OSError):
                self._executors.ask_to_stop(self._folder(attempt))
                if note:
                    self._folder(attempt).note(note)

    def _enforce_stop(self, attempt: AttemptRecord, folder: AttemptFolder) -> None:
        assert attempt.asked_to_stop_at is not None
        if attempt.id not in self._asked_to_stop:  # an earlier scheduler may have died in between
            self._asked_to_stop.add(attempt.id)
            self._executors.ask_to_stop(folder)
        timeout = self._store.experiment(self._store.trial(attempt.trial_id).experiment_id).config.preemption_timeout
        if time.time() - attempt.asked_to_stop_at > timeout:
            message = f"The trial had not stopped after preemption_timeout ({timeout:g} seconds), so it was killed."
            self._store.update(attempt, outcome="paused", message=message)
            self._executors.kill(folder)

    def _pause_if_abandoned(self, experiment_id: int) -> None:
        """A foreground experiment whose `harness run` was killed must not train on unseen."""
        followers = self._store.home.followers_lock(experiment_id)
        if is_held(followers):
            return
        with self._store.transaction():  # asked again, since a command may have got in first
            experiment = self._store.experiment(experiment_id)
            if experiment.state is State.ACTIVE and experiment.in_foreground and not is_held(followers):
                self._store.update(experiment, state=State.STOPPING_PAUSED)

    def _settle(self, experiment: ExperimentRecord, has_work: bool) -> None:
        """Give an experiment with no worker left its resting state."""
        store = self._store
        with store.transaction():
            if store.experiment(experiment.id).state is not experiment.state:
                return  # a command got in first
            trials = store.trials(experiment.id)
            unfinished = [trial for trial in trials if trial.state is State.ACTIVE]
            if not (has_work or unfinished):
                counted = [trial for trial in trials if not trial.is_invalid]
                has_failed = bool(counted) and all(trial.state is State.ERROR for trial in counted)
                was_killed = bool(counted) and all(trial.state is State.CANCELED for trial in counted)
                state = State.ERROR if has_failed else State.CANCELED if was_killed else State.COMPLETED
                store.update(experiment, state=state, ended_at=now())
                apply_retention(store, experiment)  # for those that another experiment has needed in the meantime
            elif experiment.state is State.STOPPING_PAUSED:
                store.update(experiment, state=State.PAUSED)
            else:
                for trial in unfinished:
                    store.update(trial, state=State.CANCELED)
                store.update(experiment, state=State.CANCELED, ended_at=now())
            store.forget_shell_variables()
