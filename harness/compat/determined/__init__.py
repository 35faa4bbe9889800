"""`import determined`, as trial-harness provides it."""

import contextlib
import importlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.integrations.cluster_info import ClusterInfo, TrialInfo, get_cluster_info
from harness.training.inference.checkpoint_code import importing_from

from . import _absent, core

__all__ = ["LOG_FORMAT", "ClusterInfo", "ExperimentConfig", "TrialInfo", "core", "get_cluster_info", "import_from_path"]
__version__ = "0.38.1"  # the release whose API this is
LOG_FORMAT = "%(levelname)s: [%(process)s] %(name)s: %(message)s"

_NEED_TORCH = {"InvalidHP": "InvalidHP", "TrialContext": "PyTorchTrialContext"}


class ExperimentConfig(dict[str, Any]):
    def slots_per_trial(self) -> int:
        return int(self["resources"]["slots_per_trial"])

    def experiment_seed(self) -> int:
        return int(self.get("reproducibility", {}).get("experiment_seed", 0))

    def scheduling_unit(self) -> int:
        return int(self.get("scheduling_unit", 100))

    def get_records_per_epoch(self) -> int | None:
        return self.get("records_per_epoch")

    def get_searcher_metric(self) -> str:
        return str(self["searcher"]["metric"])

    def get_optimizations_config(self) -> dict[str, Any]:
        return dict(self.get("optimizations", {}))


@contextlib.contextmanager
def import_from_path(path: str | os.PathLike[str]) -> Iterator[None]:
    """Import from the folder inside the block, even where a module of the same name is already loaded."""
    if not Path(path).is_dir():
        raise ValueError(f"import_from_path was given {path}, which is no folder.")
    with importing_from(Path(path).absolute(), for_later_imports=False):
        yield


def __getattr__(name: str) -> Any:
    if name in _NEED_TORCH:
        return getattr(importlib.import_module("trial_api"), _NEED_TORCH[name])
    if name in ("pytorch", "errors", "experimental", "horovod", "launch", "tensorboard", "transformers"):
        return importlib.import_module(f"{__name__}.{name}")
    raise _absent.error_for(__name__, name)
