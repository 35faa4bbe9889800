"""The part of the Slurm executor that needs no scheduler: choosing a launch, and what a job's files tell."""

import contextlib
import dataclasses
import os
import sys
from pathlib import Path

import xxhash

from harness.config.experiment import ExperimentConfig
from harness.errors import InputError
from harness.executors.base import Executor, Foreground, own_variables, requested_slot_count
from harness.executors.slurm.allocation import Allocation
from harness.executors.slurm.commands import Slurm, outside_any_job
from harness.executors.slurm.in_allocation import InAllocation
from harness.executors.slurm.job import attempt as job_attempt
from harness.executors.slurm.job.folder import JobFolder
from harness.executors.slurm.sbatch import Submitter
from harness.protocol.attempt_folder import AttemptFolder
from harness.records import AttemptRecord, ExperimentRecord, Launch
from harness.store.home import Home
from harness.store.network_fs import mark_as_shared


class StatelessSlurmExecutor(Executor):
    name = "slurm"
    runs_jobs = True

    @classmethod
    def launch_for(cls, config: ExperimentConfig, home: Home, in_foreground: bool) -> Launch | None:
        """Use the job that `harness run` is in, unless told to run locally. Otherwise submit jobs, if told to."""
        may_use_own_job = in_foreground and config.runtime.executor != "local"
        allocation = Allocation.around_this_process() if may_use_own_job else None
        if allocation is None and config.runtime.executor != cls.name:
            return None
        mark_as_shared(home.root)
        variables = outside_any_job(own_variables())
        if allocation is not None:
            slots, cores = allocation.slots(config.resources.slots_per_trial, requested_slot_count())
            request = f"{allocation.job_id} {xxhash.xxh3_64_hexdigest(os.fsencode(repr([Path.cwd(), sys.argv[1:]])))}"
            return Launch(sys.executable, variables, slots, cores, cls.name, allocation.run, request)
        submitter = Submitter(Slurm(os.environ))
        submitter.check(config)
        return Launch(sys.executable, variables, [], submitter.cores_per_rank(config), cls.name)

    @classmethod
    def foreground(cls, launch: Launch) -> Foreground:
        return InAllocation(Allocation(launch.allocation)) if launch.allocation else Foreground()

    @classmethod
    def check_can_run_in_background(cls, experiment: ExperimentRecord, config: ExperimentConfig) -> None:
        """Refuse an experiment that began in the user's own job, since it would train on the login node."""
        if experiment.launch.allocation and config.runtime.executor is None:
            raise InputError(
                f"Experiment {experiment.id} ran in a Slurm job of your own. Submit that again, or say where it is to "
                f"run: harness experiment continue {experiment.id} --config runtime.executor=slurm (or local)."
            )

    @classmethod
    def has_started(cls, folder: AttemptFolder) -> bool:
        return JobFolder.of(folder) is not None

    @classmethod
    def may_be_running(cls, folder: AttemptFolder) -> bool:
        job = JobFolder.of(folder)
        return job is not None and not (job.has("closed") or job.has("dismissed"))

    @classmethod
    def job_id(cls, folder: AttemptFolder) -> int | None:
        job = JobFolder.of(folder)
        job_id = job.read_id() if job else None
        return int(job_id) if job_id else None

    @classmethod
    def is_queued(cls, folder: AttemptFolder, attempt: AttemptRecord) -> bool:
        """Return whether the job waits in Slurm's queue, as it does before an attempt and again after it."""
        return cls.has_started(folder) and (attempt.outcome is not None or not job_attempt.is_claimed(folder))

    @classmethod
    def waiting_for(cls, folder: AttemptFolder) -> str | None:
        job = JobFolder.of(folder)
        return job.read_wait() if job else None

    @classmethod
    def has_successor(cls, folder: AttemptFolder) -> bool:
        return job_attempt.has_successor(folder)

    @classmethod
    def take_over_checkpoints(cls, folder: AttemptFolder, offset: int) -> set[str]:
        folder.write_number(job_attempt.INGESTED, offset)
        job = JobFolder.of(folder)
        return job.pruned() if job else set()

    @classmethod
    def forget_variables(cls, folder: AttemptFolder) -> None:
        if job := JobFolder.of(folder):
            with contextlib.suppress(OSError):
                job.write_request(dataclasses.replace(job.read_request(), environment={}))
