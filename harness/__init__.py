"""Runs PyTorch trials that resume by themselves. Trials themselves import `trial_api`."""

import importlib
from typing import TYPE_CHECKING

from harness.errors import HarnessError

__version__ = "0.1.0"
__all__ = [
    "Batch",
    "Epoch",
    "HarnessError",
    "Loop",
    "Trainer",
    "__version__",
    "client",
    "hyperparameters",
    "init",
    "load_trial",
    "report",
]

if TYPE_CHECKING:
    from harness import client
    from harness.integrations.attachment.reporting.report import report
    from harness.integrations.cluster_info import hyperparameters
    from harness.integrations.load_trial import load_trial
    from harness.integrations.loop.loop import Loop
    from harness.integrations.trainer import Trainer
    from harness.integrations.trainer_context import init
    from harness.integrations.units import Batch, Epoch
else:
    _MODULES = {
        "load_trial": "integrations.load_trial",
        "Loop": "integrations.loop.loop",
        "report": "integrations.attachment.reporting.report",
        "hyperparameters": "integrations.cluster_info",
        "init": "integrations.trainer_context",
        "Trainer": "integrations.trainer",
        "Batch": "integrations.units",
        "Epoch": "integrations.units",
    }

    def __getattr__(name: str) -> object:
        # Resolved late, so that the command line starts without torch.
        if name in _MODULES:
            return getattr(importlib.import_module(f"harness.{_MODULES[name]}"), name)
        if name == "client":
            return importlib.import_module("harness.client")
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
