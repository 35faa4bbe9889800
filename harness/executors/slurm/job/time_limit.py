"""Watches a running job's time limit, and has the job requeued."""

import contextlib
import math
import os
import threading
import time

from harness.errors import HarnessError
from harness.executors.slurm.commands import ListedJob, Slurm, SlurmRefused, SlurmUnreachable

TOO_SHORT = (
    "The time limit came before the trial had saved anything. Raise the limit, or slurm.seconds_to_save. "
    "A script has to save when it is asked to stop."
)
_SECONDS_TO_SAVE = 300
_SECONDS_BETWEEN_ASKING = 600  # a limit can be changed
_SECONDS_BETWEEN_TRIES = 5


class TimeLimit:
    def __init__(self, slurm: Slurm, job_id: str, seconds_to_save: float | None) -> None:
        self._slurm = slurm
        self._job_id = job_id
        self._seconds_to_save = seconds_to_save
        self._pause_at = self._give_up_at = math.inf
        self.is_nearly_over = False
        self.began_late: bool | None = None  # Late means with less than half of the job's time left.
        threading.Thread(target=self._keep_time, name="time-limit", daemon=True).start()

    @property
    def is_over(self) -> bool:
        """Whether the job has only just enough time left to requeue itself."""
        return self.is_nearly_over and time.monotonic() >= self._give_up_at

    def _keep_time(self) -> None:
        while True:
            wait = _SECONDS_BETWEEN_TRIES * 6
            with contextlib.suppress(HarnessError):
                asked_at, job = time.monotonic(), self._state()
                self.began_late = job.seconds_left < job.limit / 2 if self.began_late is None else self.began_late
                margin = min(self._seconds_to_save or min(_SECONDS_TO_SAVE, job.limit / 4), job.limit * 0.9)
                self._pause_at = asked_at + job.seconds_left - margin
                self._give_up_at, wait = self._pause_at + margin * 0.95, _SECONDS_BETWEEN_ASKING
            if (left := self._pause_at - time.monotonic()) <= 1:  # Slurm counts in whole seconds
                self.is_nearly_over = True
                return
            time.sleep(min(wait, left))

    def _state(self) -> ListedJob:
        if (job := self._slurm.jobs(only=self._job_id).get(self._job_id)) is None:
            raise SlurmRefused(f"squeue does not list job {self._job_id}")
        return job

    def requeue(self) -> bool:
        """Requeue the job and return True, unless Slurm is ending it for `scancel` or is requeueing it anyway.

        It waits for a controller that is down, and may raise SlurmRefused.
        """
        while True:
            with contextlib.suppress(SlurmUnreachable):
                job = self._state()
                if not (job.state == "RUNNING" or job.reason == "TimeLimit" or job.was_preempted):
                    return False
                self._slurm.run("scontrol", "requeue", self._name_of_this_job_alone())
                return True
            time.sleep(_SECONDS_BETWEEN_TRIES)

    def _name_of_this_job_alone(self) -> str:
        """Return a name for only this job. One element of an array has the id of the whole array."""
        array, element = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
        return f"{array}_{element}" if array and element else self._job_id
