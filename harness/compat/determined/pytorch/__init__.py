"""The names of `determined.pytorch`."""

# ruff: noqa: F401 (every import is one of the module's names)
# mypy: implicit-reexport
import torch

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
from trial_api._runtime import FunctionReducer, adapt_batch_sampler

from .. import _absent
from . import dsat, samplers
from ._loading import CheckpointLoadContext, load_trial_from_checkpoint_path

__getattr__ = _absent.in_module(__name__)
_SimpleReducer = FunctionReducer  # private, but Determined's own examples import it


def reset_parameters(model: torch.nn.Module) -> None:
    """Initialise every layer afresh."""
    for layer in model.modules():
        if callable(reset := getattr(layer, "reset_parameters", None)):
            reset()
