"""What a process can learn about the trial that it is part of."""

import socket
from typing import Any

from harness.integrations.checkpoint_lookup import latest_checkpoint
from harness.protocol.attempt_folder import AttemptFolder, Mark
from harness.protocol.spec import AttemptSpec
from harness.training.distributed.network import LOOPBACK, own_node, ranks_by_node


class TrialInfo:
    def __init__(self, spec: AttemptSpec) -> None:
        self.trial_id, self.experiment_id, self.trial_seed = spec.trial_id, spec.experiment_id, spec.seed
        self._hparams = spec.hparams
        self._config = config = spec.config.as_trials_see_it()  # It is private in Determined, but programs read it.
        config["searcher"] = {key: value for key, value in config["searcher"].items() if value is not None}

    @property
    def hparams(self) -> dict[str, Any]:
        if folder := AttemptFolder.of_this_process():
            folder.mark(Mark.READS_HYPERPARAMETERS)
        return self._hparams


class ClusterInfo:
    task_type = "TRIAL"
    cluster_id = "trial-harness"
    master_url = "local"  # there is none, and `determined.experimental.client` needs none

    def __init__(self, spec: AttemptSpec) -> None:
        self.trial = TrialInfo(spec)
        self.latest_checkpoint = latest_checkpoint(spec)
        self.user_data = self.trial._config["data"]
        self.task_id = spec.task_id
        self.allocation_id = f"{self.task_id}.{spec.attempt}"
        self.agent_id = socket.gethostname()
        self.container_rank = own_node(spec)
        self.container_addrs = [node.address for node in spec.nodes] or [LOOPBACK]
        self.container_slot_counts = ranks_by_node(spec) if spec.config.resources.slots_per_trial else [0]
        self.slot_ids = list(range(self.container_slot_counts[self.container_rank]))
        self._on_gpu = spec.on_gpu

    @property
    def gpu_uuids(self) -> list[str]:
        if not self._on_gpu:
            return []
        import torch

        return [f"GPU-{torch.cuda.get_device_properties(index).uuid}" for index in range(torch.cuda.device_count())]


def get_cluster_info() -> ClusterInfo | None:
    """Return what is known of this process's trial, or None outside an experiment."""
    folder = AttemptFolder.of_this_process()
    return ClusterInfo(AttemptSpec.read(folder.spec)) if folder else None


def hyperparameters() -> dict[str, Any]:
    """Return the trial's hyperparameters. Outside an experiment there are none."""
    info = get_cluster_info()
    return info.trial.hparams if info else {}
