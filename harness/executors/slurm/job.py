"""A job's own process: `python -m harness.executors.slurm.job FOLDER`.

It makes attempts until the trial needs no more, and has itself requeued when it loses its nodes. It needs no scheduler.
"""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

from harness.errors import InputError
from harness.executors.slurm.allocation import gpus_on_each_node, nodes_of_slots
from harness.executors.slurm.commands import Slurm, SlurmRefused, SlurmUnreachable, counts_by_node
from harness.executors.slurm.job_folder import JobFolder
from harness.executors.slurm.job_state import JobState
from harness.executors.slurm.step import Step
from harness.executors.slurm.time_limit import TOO_SHORT, TimeLimit
from harness.garbage import collect_rarely
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.events import Ended, EventWriter
from harness.protocol.rank_folder import RankEnding
from harness.protocol.signals import SLURMS_SIGNALS
from harness.protocol.spec import AttemptSpec, Node
from harness.protocol.worker_variables import worker_environment
from harness.worker.command_endings import explained
from harness.worker.command_runner import pass_over_damage
from harness.worker.preparation import prepare_working_folder

_SECONDS_BETWEEN_TRIES = 5
_SECONDS_BETWEEN_READINGS = 1


class Job:
    def __init__(self, folder: JobFolder, job_id: str) -> None:
        self._folder = folder
        self._id = job_id
        self._order = folder.read_order()
        self._slurm = Slurm(os.environ)
        self._ledger = JobState(folder)
        settings = AttemptSpec.read(self._ledger.folder.spec).config.slurm
        # A user's own allocation is looked after by the `harness run` in it.
        self._lease = None if self._order.allocation else TimeLimit(self._slurm, job_id, settings.seconds_to_save)
        self._was_signalled = self._is_pausing = False
        self._next_reading = 0.0

    def run(self) -> None:
        for number in SLURMS_SIGNALS:
            signal.signal(number, lambda *_: setattr(self, "_was_signalled", True))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SLURMS_SIGNALS)
        had_all_its_time = True
        while not self._folder.has("dismissed") and (attempt := self._ledger.claim_next()):
            ended, suspects_a_node = self._make(attempt, had_all_its_time)
            if attempt.is_sealed():
                return None
            EventWriter(attempt.events).emit(ended)
            self._ledger.catch_up()
            may_restart = ended.outcome == "failed" and AttemptSpec.read(attempt.spec).restarts_left > 0
            is_interrupted = self._was_signalled or attempt.was_signalled() or self._is_out_of_time()
            if may_restart and not (is_interrupted or suspects_a_node):
                had_all_its_time = False
            elif may_restart or (ended.outcome == "paused" and is_interrupted and not self._ledger.waits_at_a_rung):
                return self._go_on_elsewhere()
            else:
                break
        is_superseded = self._ledger.folder.successor.job == self._folder  # by another run of this job
        return None if is_superseded else self._folder.mark("closed")

    def _is_out_of_time(self) -> bool:
        return self._lease is not None and self._lease.is_nearly_over

    def _go_on_elsewhere(self) -> None:
        if self._lease is None or self._folder.has("dismissed"):
            return self._folder.mark("closed")
        self._folder.mark("unrequeued")
        try:
            self._lease.renew()
        except SlurmRefused as error:
            self._ledger.folder.note(f"Job {self._id} cannot requeue itself: {error}. The scheduler submits another.")
            return self._folder.mark("closed")
        return self._folder.unmark("unrequeued")

    def _make(self, attempt: AttemptFolder, had_all_its_time: bool) -> tuple[Ended, bool]:
        """Also returns whether a node may be at fault."""
        self._is_pausing = False
        if (nodes := self._nodes()) is None or self._folder.has("dismissed"):
            return Ended("paused"), False
        spec = AttemptSpec.read(attempt.spec)
        try:
            has_gpus = any(node.gpus for node in nodes) if self._order.allocation else gpus_on_each_node(os.environ) > 0
        except InputError as error:
            return Ended("broken", str(error)), False
        spec = spec.model_copy(
            update={"nodes": nodes, "on_gpu": has_gpus and spec.config.resources.slots_per_trial > 0}
        )
        spec.write(attempt.spec)
        attempt.note(
            f"Slurm job {self._id} runs on {', '.join(node.name for node in nodes[:8])}{'...' * (len(nodes) > 8)}."
        )
        os.environ.update(spec.config.environment.variables(spec.on_gpu))  # an object store's credentials among them
        if ended := prepare_working_folder(attempt, spec) or pass_over_damage(attempt, spec):
            return ended, False
        with attempt.log.open("a", errors="replace") as log:
            step = Step(attempt, spec, log, lambda: self._look_after(attempt))
            step.start(self._order.python, worker_environment(os.environ, spec))
            ended = step.watch()
        cause = step.first_cause
        if cause and cause.is_silent and spec.config.entry.trial_class is None:
            ended = explained(RankEnding(ended.outcome, ended.message, is_silent=True), attempt.log)
        self._ledger.catch_up()
        if ended.outcome == "failed" and (self._was_signalled or attempt.was_signalled()):
            ended = Ended("paused", f"Slurm was ending the job, so this spends no restart. {ended.message}")
        elif ended.outcome == "paused" and had_all_its_time and self._is_out_of_time() and not self._ledger.has_saved:
            ended = Ended("failed", TOO_SHORT)
        return ended, cause.lost_a_peer if cause else len(nodes) > 1

    def _look_after(self, attempt: AttemptFolder) -> Ended | None:
        if self._was_signalled and not attempt.was_signalled():
            attempt.note_signal()
        if not self._is_pausing and (self._is_out_of_time() or self._folder.has("dismissed")):
            self._is_pausing = True
            attempt.request_stop()
            if self._is_out_of_time():
                attempt.note("Pausing, since the job's time limit is near. It is requeued, and spends no restart.")
        if time.monotonic() >= self._next_reading:
            self._next_reading = time.monotonic() + _SECONDS_BETWEEN_READINGS
            if attempt.is_sealed():  # another run of this job has taken over, or the trial was killed
                return Ended("paused")
            self._ledger.catch_up()
            self._ledger.prune()
        if self._lease is not None and self._lease.is_over:
            return Ended("paused", "The trial had not stopped by the time limit. Raise slurm.seconds_to_save.")
        return None

    def _nodes(self) -> list[Node] | None:
        """None if the job is told to stop while the controller is down."""
        while not (self._was_signalled or self._folder.has("dismissed")):
            with contextlib.suppress(SlurmUnreachable):
                addresses = self._slurm.addresses(os.environ["SLURM_JOB_NODELIST"])
                if self._order.allocation:
                    return nodes_of_slots(self._order.slots, addresses)
                pairs = zip(addresses.items(), counts_by_node(os.environ["SLURM_TASKS_PER_NODE"]), strict=True)
                return [Node(name=name, address=address, ranks=ranks) for (name, address), ranks in pairs]
            time.sleep(_SECONDS_BETWEEN_TRIES)
        return None


if __name__ == "__main__":
    collect_rarely()
    signal.pthread_sigmask(signal.SIG_BLOCK, SLURMS_SIGNALS)
    job_folder, own_id = JobFolder(Path(sys.argv[1])), os.environ["SLURM_JOB_ID"]
    if job_folder.take(own_id) and not job_folder.has("closed"):
        Job(job_folder, own_id).run()
