"""What a process can learn about the trial that it is part of."""

import socket
from dataclasses import dataclass
from typing import Any

from harness.integrations.checkpoint_lookup import latest_checkpoint
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.spec import AttemptSpec
from harness.training.distributed.network import LOOPBACK, own_node, ranks_by_node


@dataclass(frozen=True)
class TrialInfo:
    trial_id: int
    experiment_id: int
    trial_seed: int
    hparams: dict[str, Any]
    _config: dict[str, Any]  # private in Determined, but published programs read it


class ClusterInfo:
    task_type = "TRIAL"
    cluster_id = "trial-harness"
    master_url = "local"  # there is none, and `determined.experimental.client` needs none

    def __init__(self, spec: AttemptSpec) -> None:
        config = spec.config.as_trials_see_it()
        config["searcher"] = {key: value for key, value in config["searcher"].items() if value is not None}
        self.trial = TrialInfo(spec.trial_id, spec.experiment_id, spec.seed, spec.hparams, config)
        self.latest_checkpoint = latest_checkpoint(spec)
        self.user_data = config["data"]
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
