"""The command and the variables that a worker runs with."""

import json
from collections.abc import Mapping

from harness.determined_path import with_determined
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.spec import AttemptSpec
from harness.ranks import without_rank_variables

ASK_FOR_THE_CPU = "To train on the CPU, run the command with CUDA_VISIBLE_DEVICES= in front of it."


def torch_lacks_the_gpu(version: str, cause: str) -> str:
    fix = "Install a build of torch that suits the driver."
    return f"This trial has a GPU, and torch {version} cannot use it: {cause.rstrip('.')}. {fix} {ASK_FOR_THE_CPU}"


def worker_command(python: str, folder: AttemptFolder, lock: int) -> list[str]:
    return [python, "-P", "-m", "harness.worker.entry", str(folder.path), str(lock)]


def worker_environment(inherited: Mapping[str, str], spec: AttemptSpec) -> dict[str, str]:
    slots = spec.config.resources.slots_per_trial
    environment = {
        # With Python's random hashing, a vocabulary built from a set would differ after every resume.
        "PYTHONHASHSEED": "0",
        **without_rank_variables(dict(inherited)),
        "PYTHONUNBUFFERED": "1",
        "PWD": str(spec.code),
        "MKL_NUM_THREADS": str(spec.threads),
        "OPENBLAS_NUM_THREADS": str(spec.threads),
        # Programs written for Determined name their output by these.
        "DET_EXPERIMENT_ID": str(spec.experiment_id),
        "DET_TRIAL_ID": str(spec.trial_id),
        "DET_TRIAL_SEED": str(spec.seed),
        "DET_TASK_ID": spec.task_id,
        "DET_ALLOCATION_ID": f"{spec.task_id}.{spec.attempt}",
        "DET_SLOT_IDS": json.dumps(list(range(spec.nodes[0].ranks if spec.nodes else slots))),
        **spec.config.environment.variables(spec.on_gpu),
        "OMP_NUM_THREADS": str(spec.threads),
    }
    return with_determined(environment)
