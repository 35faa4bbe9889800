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
from harness.executors.slurm.allocation import nodes_of_slots
from harness.executors.slurm.commands import Slurm, SlurmRefused, SlurmUnreachable, counts_by_node
from harness.executors.slurm.job.attempt import has_successor, note_signal, was_signalled
from harness.executors.slurm.job.folder import SLURMS_SIGNALS, JobFolder
from harness.executors.slurm.job.gpus import allotted_gpus, gpus_of_this_job
from harness.executors.slurm.job.state import JobState
from harness.executors.slurm.job.step import Step
from harness.executors.slurm.job.time_limit import TOO_SHORT, TimeLimit
from harness.policy.restarts import NextStep
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.events import Ended, EventWriter
from harness.protocol.spec import AttemptSpec, Node
from harness.protocol.supervision.rank_folder import RankEnding
from harness.protocol.worker_variables import worker_environment
from harness.system.disks import MARKER, outage_of
from harness.system.garbage import collect_rarely
from harness.text import abbreviate
from harness.worker.command.endings import explained
from harness.worker.preparation import prepare_working_folder, skip_damaged_checkpoints

_SECONDS_BETWEEN_TRIES = 5
_SECONDS_BETWEEN_READINGS = 1


class Job:
    def __init__(self, folder: JobFolder, job_id: str) -> None:
        self._folder = folder
        self._id = job_id
        self._request = folder.read_request()
        self._slurm = Slurm.of_this_job()
        self._state = JobState(folder)
        settings = AttemptSpec.read(self._state.folder.spec).config.slurm
        # A user's own allocation is looked after by the `harness run` in it.
        self._time_limit = (
            None if self._request.allocation else TimeLimit(self._slurm, job_id, settings.seconds_to_save)
        )
        self._was_signalled = self._is_pausing = False
        self._next_reading = 0.0

    def run(self) -> None:
        for number in SLURMS_SIGNALS:
            signal.signal(number, lambda *_: setattr(self, "_was_signalled", True))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SLURMS_SIGNALS)
        had_all_its_time = True
        while not self._folder.has("dismissed") and (attempt := self._state.claim_next()):
            folders = _visible_folders(AttemptSpec.read(attempt.spec))
            ended, suspects_a_node = self._make(attempt, had_all_its_time)
            if attempt.is_fenced():
                return
            if ended.has_failed:
                ended = ended.during(outage_of(*folders))
            EventWriter(attempt.events).emit(ended)
            self._state.catch_up()
            decision = self._state.decision()
            goes_on = decision.step in (NextStep.RESTART, NextStep.REPLAY)
            if goes_on and not suspects_a_node:
                self._back_off(decision.delay)
            is_interrupted = self._was_signalled or was_signalled(attempt) or self._is_out_of_time()
            if goes_on and not (is_interrupted or suspects_a_node):
                had_all_its_time = False
            elif goes_on or (decision.step is NextStep.RESUME and is_interrupted):
                self._requeue()
                return
            else:
                break  # In an outage too, the nodes are given back. The scheduler submits another job after it.
        if not has_successor(self._state.folder):  # Another run of this job may have begun a successor.
            self._folder.mark("closed")

    def _back_off(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not (self._was_signalled or self._is_out_of_time() or self._folder.has("dismissed")):
            if (left := deadline - time.monotonic()) <= 0:
                return
            time.sleep(min(left, _SECONDS_BETWEEN_READINGS))

    def _is_out_of_time(self) -> bool:
        return self._time_limit is not None and self._time_limit.is_nearly_over

    def _requeue(self) -> None:
        if self._time_limit is None or self._folder.has("dismissed"):
            self._folder.mark("closed")
            return
        self._folder.mark("unrequeued")
        try:
            self._time_limit.requeue()
        except SlurmRefused as error:
            self._state.folder.note(f"Job {self._id} cannot requeue itself: {error}. The scheduler submits another.")
            self._folder.mark("closed")
        else:
            self._folder.unmark("unrequeued")

    def _make(self, attempt: AttemptFolder, had_all_its_time: bool) -> tuple[Ended, bool]:
        """Run the attempt, and return its ending and whether a node may be at fault."""
        self._is_pausing = False
        try:
            spec = self._placed(AttemptSpec.read(attempt.spec))
        except InputError as error:
            return Ended("broken", str(error)), False
        if spec is None or self._folder.has("dismissed"):
            return Ended("paused"), False
        nodes = spec.nodes
        spec.write(attempt.spec)
        attempt.note(f"Slurm job {self._id} runs on {abbreviate([node.name for node in nodes], most=8)}.")
        os.environ.update(spec.config.environment.variables(spec.on_gpu))  # These may hold storage credentials.
        if ended := prepare_working_folder(attempt, spec) or skip_damaged_checkpoints(attempt, spec):
            return ended, False
        with attempt.log.open("a", errors="replace") as log:
            step = Step(attempt, spec, log, lambda: self._look_after(attempt))
            step.start(self._request.python, worker_environment(os.environ, spec))
            ended = step.watch()
        cause = step.first_cause
        if cause and cause.is_silent and spec.config.entry.is_a_command:
            ended = explained(RankEnding(ended.outcome, ended.message, is_silent=True), attempt)
        self._state.catch_up()
        if ended.outcome == "failed" and (self._was_signalled or was_signalled(attempt)):
            ended = Ended("paused", f"Slurm was ending the job, so this spends no restart. {ended.message}")
        elif ended.outcome == "paused" and had_all_its_time and self._is_out_of_time() and not self._state.has_saved:
            ended = Ended("failed", TOO_SHORT)
        return ended, cause.lost_a_peer if cause else len(nodes) > 1

    def _look_after(self, attempt: AttemptFolder) -> Ended | None:
        if self._was_signalled and not was_signalled(attempt):
            note_signal(attempt)
        if not self._is_pausing and (self._is_out_of_time() or self._folder.has("dismissed")):
            self._is_pausing = True
            attempt.request_stop()
            if self._is_out_of_time():
                attempt.note("Pausing, since the job's time limit is near. It is requeued, and spends no restart.")
        if time.monotonic() >= self._next_reading:
            self._next_reading = time.monotonic() + _SECONDS_BETWEEN_READINGS
            if attempt.is_fenced():  # another run of this job has taken over, or the trial was killed
                return Ended("paused")
            self._state.catch_up()
            self._state.prune()
        if self._time_limit is not None and self._time_limit.is_over:
            return Ended("paused", "The trial had not stopped by the time limit. Raise slurm.seconds_to_save.")
        return None

    def _placed(self, spec: AttemptSpec) -> AttemptSpec | None:
        """Return the spec with its nodes and device, or None if told to stop while the controller is down."""
        while not (self._was_signalled or self._folder.has("dismissed")):
            with contextlib.suppress(SlurmUnreachable):
                nodes = self._nodes()
                on_gpu = spec.config.resources.slots_per_trial > 0 and self._has_gpus(nodes)
                return spec.model_copy(update={"nodes": nodes, "on_gpu": on_gpu})
            time.sleep(_SECONDS_BETWEEN_TRIES)
        return None

    def _nodes(self) -> list[Node]:
        addresses = self._slurm.addresses(os.environ["SLURM_JOB_NODELIST"])
        if self._request.allocation:
            return nodes_of_slots(self._request.slots, addresses)
        pairs = zip(addresses.items(), counts_by_node(os.environ["SLURM_TASKS_PER_NODE"]), strict=True)
        return [Node(name=name, address=address, ranks=ranks) for (name, address), ranks in pairs]

    def _has_gpus(self, nodes: list[Node]) -> bool:
        if self._request.allocation:
            return any(node.gpus for node in nodes)
        gpus, ranks = gpus_of_this_job(self._slurm), max(node.ranks for node in nodes)
        if 0 < gpus < ranks and not allotted_gpus(os.environ):  # Slurm could not know how many would fit.
            raise InputError(
                f"Slurm job {self._id} has {ranks} ranks on a node, and GPUs for {gpus}. "
                f"Set slurm.slots_per_node to at most {gpus}."
            )
        return gpus > 0


def _visible_folders(spec: AttemptSpec) -> list[Path]:
    """Return the home and the storage, if this node sees them. One that it never sees has no outage to end."""
    return [each for each in spec.folders_written if os.path.exists(each / MARKER)]  # noqa: PTH110


if __name__ == "__main__":
    collect_rarely()
    signal.pthread_sigmask(signal.SIG_BLOCK, SLURMS_SIGNALS)
    job_folder, own_id = JobFolder(Path(sys.argv[1])), os.environ["SLURM_JOB_ID"]
    if job_folder.take(own_id) and not job_folder.has("closed"):
        Job(job_folder, own_id).run()
