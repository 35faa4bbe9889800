"""The scheduler's loop: watch the running attempts, plan each experiment, share the slots, and delete checkpoints."""

import contextlib
import math
import shutil
import socket
import time
from collections.abc import Callable

from harness.errors import HarnessError, InputError
from harness.executors.devices.claims import SECONDS_BETWEEN_LOOKS, GpuClaims, describe_busy
from harness.executors.local.executor import LocalExecutor
from harness.executors.registry import open_executors
from harness.policy.allotment import allot
from harness.policy.demand import Demand, demand_of
from harness.policy.lifecycle import Action, allows, closing_action
from harness.policy.slots import gpus_of
from harness.protocol.spec import DryRun
from harness.records import ExperimentRecord, State, TrialRecord
from harness.scheduler import preemption
from harness.scheduler.attempts.start import start_attempt
from harness.scheduler.attempts.watch import AttemptWatch
from harness.scheduler.checkpoint_gc import CheckpointCollector, apply_retention
from harness.scheduler.forks import trunk_is_growing
from harness.scheduler.launch_variables import forget_shell_variables
from harness.scheduler.notifications import Notifier
from harness.scheduler.outages import OutageWatch, show_waiting
from harness.scheduler.searches.decisions import decide
from harness.scheduler.searches.history import SearchHistory
from harness.scheduler.searches.sampler import Sampler
from harness.store.store import Store
from harness.system.locks import is_held

_TICK_SECONDS = 0.05


class Scheduler:
    def __init__(
        self, store: Store, local: LocalExecutor, dry_run: DryRun | None = None, notifier: Notifier | None = None
    ) -> None:
        """The caller closes `local`, so that its warm processes can serve one scheduler after another."""
        self._store = store
        self._local = local
        self._executors = open_executors(local, lambda experiment_id: store.experiment(experiment_id).launch)
        self._dry_run = dry_run
        self._notifier = notifier or Notifier(store)
        self._attempts = AttemptWatch(store, self._executors, self._notifier)
        self._outages = OutageWatch(store, self._notifier, self._attempts.outages)
        self._gpus = GpuClaims()
        self._sampler = Sampler(store)
        self._collector = CheckpointCollector(store)
        self._histories: dict[int, SearchHistory] = {}
        self._planned_on: tuple[int, int] | None = None
        self._plan_expires_at = math.inf

    def run_until_idle(self, must_leave: Callable[[], bool] = lambda: False) -> None:
        has_caught_up = False
        try:
            while not must_leave():
                self.tick()
                if not (self._flush() or self._store.has_work() or self._collector.is_busy or self._notifier.is_busy):
                    return
                if not has_caught_up and self._has_caught_up():
                    has_caught_up = True
                    self._store.home.caught_up_mark.touch()
                self._local.wait(_TICK_SECONDS)
        except BaseException:
            if self._dry_run is not None:  # no later scheduler will adopt its workers
                self._attempts.kill_all()
                while self._flush():
                    time.sleep(_TICK_SECONDS)
            raise
        finally:
            self.close()

    def _flush(self) -> bool:
        under_way = [executor.flush() for executor in self._executors.values()]
        return any(under_way)

    def _has_caught_up(self) -> bool:
        is_planned = self._planned_on == self._store.stamp()
        return is_planned and all(executor.has_caught_up() for executor in self._executors.values())

    def close(self) -> None:
        self._collector.stop()
        self._gpus.keep_only(())
        self._sampler.keep_only(())
        for executor in self._executors.values():
            if executor is not self._local:
                executor.close()

    def tick(self) -> None:
        store = self._store
        store.check_is_still_there()
        for attempt in store.running_attempts():
            self._attempts.watch(attempt)
        for experiment in store.busy_experiments():
            if self._is_abandoned(experiment):
                self._pause_if_abandoned(experiment.id)
        news = self._sampler.has_news(), self._outages.has_news(), time.time() >= self._plan_expires_at
        if any(news) or self._planned_on != store.stamp():  # Nothing else changes a plan.
            self._planned_on, self._plan_expires_at = store.stamp(), math.inf
            self._plan()
        self._collector.collect()
        self._notifier.collect()

    def _is_abandoned(self, experiment: ExperimentRecord) -> bool:
        """Return whether it is a foreground experiment whose `harness run` was killed. It must not train on unseen."""
        is_in_foreground = experiment.state is State.ACTIVE and experiment.in_foreground
        return is_in_foreground and not is_held(self._store.home.followers_lock(experiment.id))

    def _pause_if_abandoned(self, experiment_id: int) -> None:
        with self._store.transaction():
            experiment = self._store.experiment(experiment_id)
            if self._is_abandoned(experiment):  # asked again, since a command may have got in first
                self._store.transition(experiment, Action.PAUSE)

    def _plan(self) -> None:
        busy = self._store.busy_experiments()
        self._histories = {each.id: self._histories.get(each.id) or SearchHistory(self._store) for each in busy}
        self._sampler.keep_only([each.id for each in busy if each.state is State.ACTIVE])
        demands = {}
        for experiment in busy:
            planned_on, self._planned_on = self._planned_on, None  # so that a plan that was cut short is made again
            with self._attempts.failing_only(experiment), self._attempts.riding_out_the_disk(experiment):
                if demand := self._advance(experiment):
                    demands[experiment.id] = demand
                self._planned_on = planned_on
        lacking_gpus = self._share_slots(demands)
        for experiment in self._store.busy_experiments():
            cause = self._outages.causes.get(experiment.id) or lacking_gpus.get(experiment.id)
            if cause and self._dry_run is not None:
                raise HarnessError(cause)
            show_waiting(self._store, experiment, cause)

    def _advance(self, experiment: ExperimentRecord) -> Demand | None:
        """Carry out the searcher's decisions and the user's requests, and return what the experiment wants of slots."""
        store = self._store
        progress = decide(store, experiment, self._histories[experiment.id])
        trials = {trial.id: trial for trial in progress.trials}
        running = [attempt for attempt in store.running_attempts() if attempt.trial_id in trials]
        for attempt in running:
            if trials[attempt.trial_id].state is not State.ACTIVE:
                self._attempts.kill(attempt)
            with contextlib.suppress(OSError):  # A trial that gets no verdict pauses.
                store.folder_of(attempt).write_verdict(*progress.standing(trials[attempt.trial_id]))
        has_work = any(progress.left_to_create()) or progress.has_unfinished_trials
        if experiment.state is State.ACTIVE and has_work:
            if experiment.launch.host not in (None, socket.gethostname()):
                return None
            protected = {attempt.id for attempt in running if preemption.is_protected(store, attempt)}
            may_create = not (self._sampler.is_slow(experiment.id) or trunk_is_growing(store, experiment))
            demand = demand_of(experiment, progress, running, time.time(), may_create, protected)
            self._plan_expires_at = min(self._plan_expires_at, demand.changes_at)
            if experiment.id in self._outages.causes:
                demand.claim.wanted = 0
            return demand
        if not running:
            self._bring_to_rest(experiment, has_work)
        for attempt in running:
            if experiment.state is State.STOPPING_KILLED:
                self._attempts.kill(attempt)
            else:
                self._attempts.ask_to_stop(attempt)
        return None

    def _bring_to_rest(self, experiment: ExperimentRecord, has_work: bool) -> None:
        store = self._store
        with store.transaction():
            trials = store.trials(experiment.id)
            action = closing_action(trials, has_work)
            if store.experiment(experiment.id).state is not experiment.state or not allows(experiment, action):
                return  # a command got in first
            store.transition(experiment, action, waiting_for=None)
            if action is not Action.FINISH_STOPPING:
                apply_retention(store, experiment)  # Some were kept while another experiment needed them.
            elif experiment.state is not State.STOPPING_PAUSED:
                for trial in trials:
                    if trial.state is State.ACTIVE:
                        store.transition(trial, Action.KILL)
            forget_shell_variables(store)
        self._notifier.tell_of_end(experiment)

    def _share_slots(self, demands: dict[int, Demand]) -> dict[int, str]:
        """Start and pause trials. Return why each experiment that lacks only a GPU which others hold cannot start."""
        running = {attempt.id: attempt for attempt in self._store.running_attempts()}
        taken = {slot for attempt in running.values() for slot in attempt.slots}
        lacking = {number: why for number, demand in demands.items() if (why := self._drop_busy_gpus(demand, taken))}
        allotment = allot(claims := [demand.claim for demand in demands.values()], taken)
        is_any_protected = any(not holder.is_preemptible for claim in claims for holder in claim.holders)
        if is_any_protected and len(claims) > 1 and any(claim.granted < claim.wanted for claim in claims):
            self._plan_expires_at = min(self._plan_expires_at, time.time() + preemption.SECONDS_BETWEEN_LOOKS)
        for attempt_id, winner in allotment.pauses.items():
            why = "to keep to the experiment's limits" if winner is None else f"to make room for experiment {winner}"
            note = f"Pausing {why}. It resumes by itself, and spends no restart."
            self._attempts.ask_to_stop(running[attempt_id], note)
        for experiment_id, slots in allotment.starts:
            with contextlib.suppress(InputError):  # a command has removed the experiment
                self._start(self._store.experiment(experiment_id), demands[experiment_id].next_up.pop(0), slots)
        in_use = (attempt for attempt in self._store.running_attempts() if attempt.executor == self._local.name)
        self._gpus.keep_only(
            (self._store.experiment_of(each.trial_id).launch, gpu) for each in in_use for gpu in gpus_of(each.slots)
        )
        return {number: why for number, why in lacking.items() if not demands[number].claim.trials}

    def _drop_busy_gpus(self, demand: Demand, taken: set[str]) -> str | None:
        """Take the GPUs that others hold out of the claim, and return what holds them."""
        claim = demand.claim
        if not (claim.wanted and claim.slots_per_trial and gpus_of(claim.slots)):
            return None
        experiment = self._store.experiment(claim.experiment_id)
        if experiment.launch.executor != self._local.name or experiment.config.runtime.share_gpus:
            return None
        if not (busy := self._gpus.claim(experiment.launch, ours=set(gpus_of(taken)))):
            return None
        claim.slots = [slot for slot in claim.slots if busy.keys().isdisjoint(gpus_of([slot]))]
        self._plan_expires_at = min(self._plan_expires_at, time.time() + SECONDS_BETWEEN_LOOKS)
        return describe_busy(busy)

    def _start(self, experiment: ExperimentRecord, next_up: TrialRecord | int, slots: list[str]) -> None:
        if experiment.state is not State.ACTIVE:
            return
        if self._outages.holds_back(experiment):
            self._planned_on = None  # so that others get its slots
            return
        with self._attempts.failing_only(experiment):
            trial = self._sampler.create_trial(experiment, next_up) if isinstance(next_up, int) else next_up
            if shutil.which(python := experiment.launch.python) is None:
                fix = f"To go on with another, run this from it: harness experiment continue {experiment.id}"
                self._attempts.fail_experiment(experiment.id, f"The experiment's Python, {python}, is gone. {fix}")
            elif trial is not None:
                with self._attempts.failing_only(trial):
                    start_attempt(self._store, self._executors, trial, slots, self._dry_run)
