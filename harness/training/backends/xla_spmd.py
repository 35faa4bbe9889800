"""torch_xla's SPMD mode: one process drives a mesh of devices, and XLA divides the graph among them."""

import functools
import itertools
import math
import os
import warnings
from typing import Any

import numpy as np
import torch
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr

from harness.checkpoint.format.lazy_tensor import StoredTensor, leaves, map_leaves
from harness.config.experiment import ExperimentConfig
from harness.training.backends.support import xla_shards
from harness.training.backends.xla import Xla
from harness.training.distributed.process_groups import ProcessGroups
from trial_api import TrialError
from trial_api._runtime import PartitionSpec

_BATCH_AXIS = "data"


class XlaSpmd(Xla):
    name = "xla_spmd"

    @classmethod
    def start_library(
        cls, config: ExperimentConfig, process_groups: ProcessGroups, device: torch.device
    ) -> torch.device:
        mesh = config.runtime.mesh
        if mesh:
            os.environ.setdefault("CPU_NUM_DEVICES", str(math.prod(mesh.values())))
        if os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "1":  # torch_xla's default, at which each compilation warns
            os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"
        warnings.filterwarnings("ignore", "Using a non-tuple sequence", module="torch_xla")
        xr.use_spmd()
        count = xr.global_runtime_device_count()
        sizes = mesh or {_BATCH_AXIS: count}
        if math.prod(sizes.values()) != count:
            raise TrialError(
                f"runtime.mesh is {sizes}, which takes {math.prod(sizes.values())} devices, and XLA has {count}. "
                f"Choose sizes whose product is {count}."
            )
        xs.set_global_mesh(xs.Mesh(np.arange(count), tuple(sizes.values()), tuple(sizes)))
        return super().start_library(config, process_groups, device)

    def __init__(self, device: torch.device, process_groups: ProcessGroups, config: ExperimentConfig) -> None:
        super().__init__(device, process_groups, config)
        self._mesh = xs.get_global_mesh()
        self._label = ",".join(f"{axis}={size}" for axis, size in self._mesh.shape().items())

    def mark_sharding(self, tensor: torch.Tensor, partition_spec: PartitionSpec) -> None:
        if tensor.device != self.device:
            raise TrialError(
                f"mark_sharding was given a tensor on {tensor.device}. Call it after wrap_model or to_device."
            )
        for axis in itertools.chain(*(entry if isinstance(entry, tuple) else [entry] for entry in partition_spec)):
            if axis is not None and axis not in self._mesh.axis_names:
                raise TrialError(
                    f"mark_sharding names the axis {axis!r}, and runtime.mesh has {', '.join(self._mesh.axis_names)}. "
                    f"Add it there: `{axis}: 1` divides nothing."
                )
        if xla_shards.sharding_of(tensor):
            xs.clear_sharding(tensor)
        xs.mark_sharding(tensor, self._mesh, tuple(partition_spec))

    def spread(self, batch: Any) -> None:
        if _BATCH_AXIS not in self._mesh.axis_names:
            return
        for _, leaf in leaves(batch):
            if isinstance(leaf, torch.Tensor) and leaf.ndim and leaf.device == self.device:
                self.mark_sharding(leaf, (_BATCH_AXIS, *[None] * (leaf.ndim - 1)))

    def _fetch(self, tensor: torch.Tensor) -> tuple[torch.Tensor, str | None]:
        xm.wait_device_ops()  # Shards cannot be listed while the last step is still running.
        sharding = xla_shards.sharding_of(tensor)
        return xla_shards.fetch(tensor), f"{self._label} {sharding}" if sharding else None

    def for_restoring(self, parts: dict[str, Any]) -> dict[str, Any]:
        """Give each tensor its saved sharding. XLA shards unmarked tensors too, and its sums depend on how."""
        made: dict[Any, StoredTensor] = {}  # what was one tensor stays one

        def convert(leaf: Any, is_a_weight: bool) -> Any:
            stored = xla_shards.as_stored(leaf)
            if stored is None:
                return leaf
            mesh, _, sharding = (stored.sharding or "").partition(" ")
            fields: dict[str, Any] = vars(stored) | {"sharding": sharding if mesh == self._label else None}
            return made.setdefault(leaf, xla_shards.MeshTensor(**fields, prefers_live_sharding=is_a_weight))

        return {
            name: map_leaves(part, functools.partial(convert, is_a_weight=name.startswith("models/")))
            for name, part in parts.items()
        }
