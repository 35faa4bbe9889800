"""Builds sbatch's command line from a config. Nothing that a user wrote passes through a shell or into the script."""

import contextlib
import re
from collections.abc import Callable
from typing import Any, TypeVar

from harness.config.experiment import ExperimentConfig
from harness.config.sections.slurm import sbatch_options
from harness.errors import InputError
from harness.executors.slurm.commands import Slurm, SlurmRefused, SlurmUnreachable
from harness.executors.slurm.job.folder import JobFolder
from harness.protocol.spec import AttemptSpec

JOB_MODULE = "harness.executors.slurm.job"
_Answer = TypeVar("_Answer")
_SCRIPT = '#!/bin/sh\nexec "$@"\n'
_GPU_OPTIONS = ("--gpus", "-G", "--gpus-per-node", "--gpus-per-task", "--gpus-per-socket")
_OWN_SUBMIT_LIMIT = re.compile(r"AssocMaxSubmitJobLimit|QOSMaxSubmitJobPerUserLimit")


class Submitter:
    """Submits with the variables of `slurm`, which the job inherits."""

    def __init__(self, slurm: Slurm, answers: dict[object, Any] | None = None) -> None:
        """Submitters that share `answers` ask Slurm each question about its partitions only once."""
        self._slurm = slurm
        self._answers = {} if answers is None else answers

    def _ask_once(self, ask: Callable[..., _Answer], *arguments: str | None) -> _Answer:
        settings = frozenset(each for each in self._slurm.environment.items() if each[0].startswith("SBATCH_"))
        if (question := (ask.__name__, arguments, self._slurm.cluster, settings)) not in self._answers:
            self._answers[question] = ask(*arguments)
        answer: _Answer = self._answers[question]
        return answer

    def check(self, config: ExperimentConfig) -> None:
        """Raise InputError for what Slurm would never take. A controller that is down is waited for later."""
        if self._slurm.path_of("sbatch") is None:
            raise InputError("runtime.executor is slurm, and there is no sbatch here. Run this on a login node.")
        if len(clusters := self._slurm.named_clusters) > 1 or clusters == ["all"]:
            raise InputError(
                f"SLURM_CLUSTERS and SBATCH_CLUSTERS name {', '.join(clusters)}, and an experiment's jobs stay on one "
                "cluster. Name just one, or unset them."
            )
        with contextlib.suppress(SlurmUnreachable):
            if refusal := self._lasting_refusal(config):
                raise InputError(f"Slurm refuses this job: {refusal}. Check `slurm` and `resources`.")

    def _lasting_refusal(self, config: ExperimentConfig) -> str | None:
        try:
            self._slurm.try_out(self.options(config))
        except SlurmRefused as error:
            return None if "configuration is not available" in str(error) and self._has_nodes_down() else str(error)
        except SlurmUnreachable as error:
            # Sites close an account or a QOS with a limit of 0, and then there is no job whose end would make room.
            if _OWN_SUBMIT_LIMIT.search(str(error)) and not self._slurm.run("squeue", "-ah", "--me").strip():
                return str(error)
        return None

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
        if not (match := re.search(r"^(\d+)(?:;(\S+))?$", printed, re.MULTILINE)):
            raise SlurmRefused(f"sbatch printed {printed!r}, and no job's id")
        job_id, cluster = match.groups()
        if cluster and cluster not in (self._slurm.named_clusters or [self._slurm.cluster_name()]):
            # A site's wrapper or a file of defaults has sent it there, where squeue would not look.
            self._slurm.run("scancel", f"--clusters={cluster}", job_id)
            raise SlurmRefused(f"sbatch sends it to the cluster {cluster}. To run there, set SLURM_CLUSTERS={cluster}")
        return job_id

    def cores_per_rank(self, config: ExperimentConfig) -> int:
        given = self._option(config, "--cpus-per-task", "-c") or self._option(config, "--cpus-per-gpu") or ""
        return int(given) if given.isdecimal() else 1

    def _option(self, config: ExperimentConfig, name: str, *other_names: str) -> str | None:
        """Return the value that `sbatch_args` gives to an option, or else the one in sbatch's variable for it."""
        variable = "SBATCH_" + name.removeprefix("--").replace("-", "_").upper()
        return config.slurm.option(name, *other_names) or self._slurm.environment.get(variable)

    def options(self, config: ExperimentConfig) -> list[str]:
        return self._options(config, self._gpus_on_a_node(config))

    def _options(self, config: ExperimentConfig, gpus: int) -> list[str]:
        """Return sbatch's options for nodes with that many GPUs. The user's own come last, so that they win."""
        settings, resources = config.slurm, config.resources
        ranks = resources.ranks
        fitting = max((each for each in range(1, min(gpus, ranks) + 1) if ranks % each == 0), default=None)
        per_node = ranks if resources.is_single_node else min(settings.slots_per_node or fitting or 0, ranks)
        options = ["--requeue", f"--ntasks={ranks}"]
        if per_node:
            options += [f"--nodes={ranks // per_node}", f"--ntasks-per-node={per_node}"]
        if resources.resource_pool:
            options.append(f"--partition={resources.resource_pool}")
        if settings.time_limit is not None:
            options.append(f"--time={settings.time_limit}")
        gres = self._option(config, "--gres") or ""
        if gpus and "gpu" not in gres and not any(self._option(config, name) for name in _GPU_OPTIONS):
            gres += "," + ":".join(filter(None, ("gpu", settings.gpu_type, str(per_node))))
        for name, value in (each for each in sbatch_options(settings.sbatch_args) if each[0] != "--gres"):
            options.append(name if value is None else f"{name}={value}" if name.startswith("--") else name + value)
        return options + ([f"--gres={gres.lstrip(',')}"] if gres else [])

    def _gpus_on_a_node(self, config: ExperimentConfig) -> int:
        """Return how many GPUs a node has for slots, which is 0 in a partition without any."""
        settings, resources = config.slurm, config.resources
        if not resources.slots_per_trial:
            return 0
        partition = (
            settings.option("--partition", "-p")
            or resources.resource_pool
            or self._option(config, "--partition")
            or self._ask_once(self._partition_for, *self._options(config, gpus=0))
        )
        most = self._ask_once(self._slurm.most_gpus_on_a_node, partition, settings.gpu_type)
        return most or int(bool(settings.gpu_type))

    def _partition_for(self, *options: str) -> str | None:
        """Return the partition that Slurm would choose. A site's plugin may go by the account, the QOS or the time."""
        try:
            return self._slurm.try_out(list(options))
        except SlurmRefused:  # It may take only jobs that ask for GPUs.
            return None
