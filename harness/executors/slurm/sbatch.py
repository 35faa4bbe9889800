"""Builds sbatch's command line from a config. Nothing that a user wrote passes through a shell or into the script."""

import contextlib
import functools
import re

from harness.config.experiment import ExperimentConfig
from harness.config.sections.slurm import sbatch_options
from harness.errors import InputError
from harness.executors.slurm.commands import Slurm, SlurmRefused, SlurmUnreachable
from harness.executors.slurm.job_folder import JobFolder
from harness.protocol.spec import AttemptSpec

JOB_MODULE = "harness.executors.slurm.job"
_SCRIPT = '#!/bin/sh\nexec "$@"\n'
_GPU_OPTIONS = ("--gpus", "-G", "--gpus-per-node", "--gpus-per-task", "--gpus-per-socket")


class Submitter:
    def __init__(self, slurm: Slurm) -> None:
        self._slurm = slurm
        self._most_gpus = functools.cache(slurm.most_gpus_on_a_node)

    def check(self, config: ExperimentConfig) -> None:
        """Raise InputError for what Slurm would never take. A controller that is down is waited for later."""
        if self._slurm.path_of("sbatch") is None:
            raise InputError("runtime.executor is slurm, and there is no sbatch here. Run this on a login node.")
        try:
            with contextlib.suppress(SlurmUnreachable):
                self._slurm.run("sbatch", *self.options(config), "--test-only", "--wrap=true")
        except SlurmRefused as error:
            if "configuration is not available" not in str(error) or not self._has_nodes_down():
                raise InputError(f"Slurm refuses this job: {error}. Check `slurm` and `resources`.") from None

    def _has_nodes_down(self) -> bool:
        """Return whether any node is down. `--test-only` takes it for absent, though a real job would wait."""
        return bool(self._slurm.run("sinfo", "-h", "--states=down,drain,no_respond", "-o", "%N").strip())

    def submit(self, job: JobFolder, spec: AttemptSpec) -> str:
        """Submit the job, and return its id."""
        (script := job.path / "job.sh").write_text(_SCRIPT)
        title = re.sub(r"[^\w.-]+", "_", spec.config.name or "", flags=re.ASCII)[:40]
        ours = "--parsable", f"--chdir={job.path}", f"--output={job.log.name}", "--open-mode=append", "--export=ALL"
        command = str(script), job.read_request().python, "-P", "-m", JOB_MODULE, str(job.path)
        options = f"--job-name={title}-{spec.task_id}", *self.options(spec.config), *ours
        printed = self._slurm.run("sbatch", *options, *command)
        if not (match := re.search(r"^(\d+)(;\S+)?$", printed, re.MULTILINE)):
            raise SlurmRefused(f"sbatch printed {printed!r}, and no job's id")
        return match[1]

    def options(self, config: ExperimentConfig) -> list[str]:
        """Return sbatch's options. The user's own come last, so that they win."""
        settings, resources = config.slurm, config.resources
        ranks, gpus = resources.ranks, self._gpus_on_a_node(config)
        fitting = max((each for each in range(1, min(gpus, ranks) + 1) if ranks % each == 0), default=None)
        per_node = ranks if resources.is_single_node else min(settings.slots_per_node or fitting or 0, ranks)
        options = ["--requeue", f"--ntasks={ranks}"]
        if per_node:
            options += [f"--nodes={ranks // per_node}", f"--ntasks-per-node={per_node}"]
        if resources.resource_pool:
            options.append(f"--partition={resources.resource_pool}")
        if settings.time_limit is not None:
            options.append(f"--time={settings.time_limit}")
        gres = [settings.option("--gres")] if settings.option("--gres") else []
        if gpus and settings.option(*_GPU_OPTIONS) is None and "gpu" not in str(gres):
            gres.append(":".join(filter(None, ("gpu", settings.gpu_type, str(per_node)))))
        for name, value in (each for each in sbatch_options(settings.sbatch_args) if each[0] != "--gres"):
            options.append(name if value is None else f"{name}={value}" if name.startswith("--") else name + value)
        return options + ([f"--gres={','.join(filter(None, gres))}"] if gres else [])

    def _gpus_on_a_node(self, config: ExperimentConfig) -> int:
        """Return how many GPUs a node has for slots, which is 0 in a partition without any."""
        settings = config.slurm
        if not config.resources.slots_per_trial:
            return 0
        partition = settings.option("--partition", "-p") or config.resources.resource_pool
        return self._most_gpus(partition, settings.gpu_type) or int(bool(settings.gpu_type))
