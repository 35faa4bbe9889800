"""Hands each attempt to the executor that its experiment was launched for."""

from collections.abc import Mapping

from harness.executors.base import Exit
from harness.executors.local.executor import LocalExecutor
from harness.executors.slurm.executor import SlurmExecutor
from harness.executors.slurm.job_folder import JobRequest
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.spec import AttemptSpec
from harness.protocol.worker_variables import worker_environment
from harness.records import AttemptRecord
from harness.service.submit.environment import Launch, gpu_of


class Executors:
    def __init__(self, local: LocalExecutor, slurm: SlurmExecutor) -> None:
        self._local = local
        self.slurm = slurm

    def start(
        self, folder: AttemptFolder, spec: AttemptSpec, launch: Launch, inherited: Mapping[str, str], slots: list[str]
    ) -> None:
        if launch.is_on_slurm:
            self.slurm.start(folder, JobRequest(launch.python, dict(inherited), launch.allocation, slots))
            return
        gpus = {"CUDA_VISIBLE_DEVICES": ",".join(filter(None, map(gpu_of, slots)))}
        needs_torch = spec.config.entry.trial_class is not None
        self._local.start(folder, launch.python, worker_environment({**inherited, **gpus}, spec), needs_torch)

    def wait(self, seconds: float) -> None:
        self._local.wait(seconds)

    def is_alive(self, folder: AttemptFolder) -> bool:
        return self.slurm.is_alive(folder) if self.slurm.has(folder) else self._local.is_alive(folder)

    def ask_to_stop(self, folder: AttemptFolder) -> None:
        if self.slurm.has(folder):
            self.slurm.ask_to_stop(folder)
        folder.request_stop()

    def kill(self, folder: AttemptFolder) -> None:
        (self.slurm if self.slurm.has(folder) else self._local).kill(folder)

    def clean_up(self, folder: AttemptFolder, attempt: AttemptRecord) -> Exit:
        return self.slurm.clean_up(folder, attempt) if self.slurm.has(folder) else self._local.clean_up(folder)
