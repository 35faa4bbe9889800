"""What `harness run` does inside a user's own job: it starts the attempts there, and has the job requeued."""

import os
import signal
import subprocess
from collections.abc import Callable, Sequence

from harness.errors import HarnessError
from harness.executors.base import Foreground
from harness.executors.slurm.allocation import Allocation
from harness.executors.slurm.commands import Slurm, SlurmRefused
from harness.executors.slurm.job.attempt import was_signalled
from harness.executors.slurm.job.folder import JobFolder
from harness.executors.slurm.job.time_limit import TOO_SHORT, TimeLimit
from harness.executors.slurm.sbatch import JOB_MODULE
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.events import CheckpointSaved, Ended
from harness.records import ExperimentRecord, Launch


class InAllocation(Foreground):
    """Starts the attempts that the scheduler requests, since the scheduler may be on a machine outside the job."""

    warning_signals = (signal.SIGUSR1,)

    def __init__(self, allocation: Allocation) -> None:
        self.is_redundant = os.environ.get("SLURM_PROCID", "0") != "0"  # under `srun`, the first task starts all ranks
        self._allocation = allocation
        self._time_limit: TimeLimit | None = None
        self._started: dict[JobFolder, subprocess.Popen[bytes]] = {}
        self._attempts: set[AttemptFolder] = set()

    @property
    def is_out_of_time(self) -> bool:
        return self._time_limit is not None and self._time_limit.is_nearly_over

    def yields_to(self, running: Launch) -> bool:
        return running.allocation is not None and Allocation(running.allocation).job_id != self._allocation.job_id

    def look_after(self, experiment: ExperimentRecord, attempts: Callable[[], Sequence[AttemptFolder]]) -> None:
        job_id, seconds_to_save = self._allocation.job_id, experiment.config.slurm.seconds_to_save
        self._time_limit = self._time_limit or TimeLimit(Slurm.of_this_job(), job_id, seconds_to_save)
        if self._allocation.is_superseded_by(experiment.launch):
            raise HarnessError(f"A later run of Slurm job {job_id} has taken this experiment over.")
        for folder in attempts():
            if (job := JobFolder.of(folder)) and job.read_id() == job_id:
                self._attempts.add(folder)
                self._keep_running(job)

    def _keep_running(self, job: JobFolder) -> None:
        if job in self._started:
            if self._started[job].poll() is not None:  # also if it was killed
                job.mark("closed")
        elif (request := job.read_request()).allocation == self._allocation.run:
            of_slurm = {name: value for name, value in os.environ.items() if name.startswith("SLURM")}
            with job.log.open("ab") as log:
                self._started[job] = subprocess.Popen(
                    [request.python, "-P", "-m", JOB_MODULE, str(job.path)],
                    env=request.environment | of_slurm,
                    cwd=job.path,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )

    def requeue_if_interrupted(self, was_warned: bool, say: Callable[[str], None]) -> bool:
        assert self._time_limit is not None, "the experiment was looked after before it paused"
        if not (was_warned or self.is_out_of_time or any(was_signalled(folder) for folder in self._attempts)):
            return False
        if self.is_out_of_time and not (self._time_limit.began_late or any(map(_has_got_somewhere, self._attempts))):
            say(f"Slurm job {self._allocation.job_id} is not requeued. {TOO_SHORT}")
            return True
        try:
            if self._time_limit.requeue():
                say(f"Slurm job {self._allocation.job_id} is requeued, and will continue it.")
        except SlurmRefused as error:
            say(f"Slurm job {self._allocation.job_id} cannot be requeued: {error}. Submit it again to continue.")
        return True


def _has_got_somewhere(attempt: AttemptFolder) -> bool:
    return any(
        isinstance(event, CheckpointSaved) or (isinstance(event, Ended) and event.outcome != "paused")
        for event in attempt.read_events(0)[0]
    )
