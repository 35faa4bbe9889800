"""Everything that a trial imports. Modules with a leading underscore are not public."""

from trial_api import samplers
from trial_api._batches import TorchData, data_length, to_device
from trial_api._callback import PyTorchCallback
from trial_api._context import PyTorchExperimentalContext, PyTorchTrialContext
from trial_api._data_loader import DataLoader
from trial_api._errors import InvalidHP, TrialError
from trial_api._lr_scheduler import LRScheduler
from trial_api._reducers import MetricReducer, Reducer
from trial_api._trial import PyTorchTrial

__all__ = [
    "DataLoader",
    "InvalidHP",
    "LRScheduler",
    "MetricReducer",
    "PyTorchCallback",
    "PyTorchExperimentalContext",
    "PyTorchTrial",
    "PyTorchTrialContext",
    "Reducer",
    "TorchData",
    "TrialError",
    "data_length",
    "samplers",
    "to_device",
]
