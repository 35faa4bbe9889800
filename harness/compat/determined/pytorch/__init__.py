from torch.nn import Module

from harness.integrations.trainer import Trainer
from harness.integrations.trainer_context import init
from harness.integrations.units import Batch, Epoch, TrainUnit
from trial_api import (
    DataLoader,
    LRScheduler,
    MetricReducer,
    PyTorchCallback,
    PyTorchExperimentalContext,
    PyTorchTrial,
    PyTorchTrialContext,
    Reducer,
    TorchData,
    data_length,
    to_device,
)
from trial_api._data_loader import adapt_batch_sampler
from trial_api._reducers import FunctionReducer

from .. import _absent
from . import samplers
from ._loading import CheckpointLoadContext, load_trial_from_checkpoint_path

__all__ = [
    "Batch",
    "CheckpointLoadContext",
    "DataLoader",
    "Epoch",
    "LRScheduler",
    "MetricReducer",
    "PyTorchCallback",
    "PyTorchExperimentalContext",
    "PyTorchTrial",
    "PyTorchTrialContext",
    "Reducer",
    "TorchData",
    "TrainUnit",
    "Trainer",
    "adapt_batch_sampler",
    "data_length",
    "init",
    "load_trial_from_checkpoint_path",
    "reset_parameters",
    "samplers",
    "to_device",
]
__getattr__ = _absent.in_module(__name__)
_SimpleReducer = FunctionReducer  # private, but Determined's own examples import it


def reset_parameters(model: Module) -> None:
    """Initialise every layer afresh."""
    for layer in model.modules():
        if callable(reset := getattr(layer, "reset_parameters", None)):
            reset()
