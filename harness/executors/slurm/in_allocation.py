"""What `harness run` does inside a user's own job: it starts the attempts there, and has the job requeued."""

import os
import subprocess
from collections.abc import Callable

from harness.errors import HarnessError
from harness.executors.slurm.allocation import Allocation
from harness.executors.slurm.commands import Slurm, SlurmRefused
from harness.executors.slurm.job_folder import JobFolder
from harness.executors.slurm.sbatch import JOB_MODULE
from harness.executors.slurm.time_limit import TOO_SHORT, TimeLimit
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.events import CheckpointSaved, Ended
from harness.records import ExperimentRecord
from harness.store.store import Store


class InAllocation:
    """The home's scheduler may be on any machine, so it only orders the attempts."""

    def __init__(self, store: Store, allocation: Allocation, experiment: ExperimentRecord) -> None:
        self._store = store
        self._allocation = allocation
        self._lease = TimeLimit(Slurm(os.environ), allocation.job_id, experiment.config.slurm.seconds_to_save)
        self._started: dict[JobFolder, subprocess.Popen[bytes]] = {}
        self._attempts: set[AttemptFolder] = set()

    @property
    def is_out_of_time(self) -> bool:
        return self._lease.is_nearly_over

    def look_after(self, experiment: ExperimentRecord) -> None:
        store, later = self._store, experiment.launch.allocation or ""
        if later != self._allocation.run and later.partition(".")[0] == self._allocation.job_id:
            raise HarnessError(f"A later run of Slurm job {self._allocation.job_id} has taken this experiment over.")
        for attempt in store.running_attempts():
            if (trial := store.trial(attempt.trial_id)).experiment_id != experiment.id:
                continue
            folder = store.home.attempt(experiment.id, trial.id, attempt.number)
            if (job := folder.job) and job.read_id() == self._allocation.job_id:
                self._attempts.add(folder)
                self._keep_running(job)

    def _keep_running(self, job: JobFolder) -> None:
        if job in self._started:
            if self._started[job].poll() is not None:  # also if it was killed
                job.mark("closed")
        elif (order := job.read_order()).allocation == self._allocation.run:
            of_slurm = {name: value for name, value in os.environ.items() if name.startswith("SLURM")}
            with job.log.open("ab") as log:
                self._started[job] = subprocess.Popen(
                    [order.python, "-P", "-m", JOB_MODULE, str(job.path)],
                    env=order.environment | of_slurm,
                    cwd=job.path,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )

    def requeue_if_interrupted(self, was_warned: bool, say: Callable[[str], None]) -> bool:
        """For an experiment that has paused. Returns whether that was Slurm's doing."""
        if not (was_warned or self.is_out_of_time or any(folder.was_signalled() for folder in self._attempts)):
            return False
        if self.is_out_of_time and not (self._lease.began_late or any(map(_has_got_somewhere, self._attempts))):
            say(f"Slurm job {self._allocation.job_id} is not requeued. {TOO_SHORT}")
            return True
        try:
            if self._lease.renew():
                say(f"Slurm job {self._allocation.job_id} is requeued, and will continue it.")
        except SlurmRefused as error:
            say(f"Slurm job {self._allocation.job_id} cannot be requeued: {error}. Submit it again to continue.")
        return True


def _has_got_somewhere(attempt: AttemptFolder) -> bool:
    return any(
        isinstance(event, CheckpointSaved) or (isinstance(event, Ended) and event.outcome != "paused")
        for event in attempt.read_events(0)[0]
    )
