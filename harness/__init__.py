"""Runs PyTorch trials that resume by themselves. Trials themselves import `trial_api`."""

import importlib
from typing import TYPE_CHECKING

from harness.errors import HarnessError

__version__ = "0.1.0"
__all__ = ["HarnessError", "__version__", "client", "load_trial"]

if TYPE_CHECKING:
    from harness import client
    from harness.runtime.inference import load_trial
else:

    def __getattr__(name: str) -> object:
        # Resolved late, so that the command line starts without torch.
        if name == "load_trial":
            from harness.runtime.inference import load_trial

            return load_trial
        if name == "client":
            return importlib.import_module("harness.client")
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
