import abc
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from trial_api._batches import data_length
from trial_api._callback import PyTorchCallback
from trial_api._context import PyTorchTrialContext
from trial_api._reducers import Reducer


class PyTorchTrial(abc.ABC):
    """The base class of a trial. Define the abstract methods, and one of the two `evaluate_` methods."""

    @abc.abstractmethod
    def __init__(self, context: PyTorchTrialContext) -> None:
        """Build the models and optimizers, and register them with `context.wrap_*`."""

    @abc.abstractmethod
    def train_batch(self, batch: Any, epoch_idx: int, batch_idx: int) -> torch.Tensor | Mapping[str, Any]:
        """Train on one batch and return its metrics, or just the loss.

        `batch_idx` counts from the start of the trial, not of the epoch.
        """

    @abc.abstractmethod
    def build_training_data_loader(self) -> Iterable[Any]:
        """Return a `DataLoader`, ours or torch's, or anything else that yields batches afresh on each pass."""

    @abc.abstractmethod
    def build_validation_data_loader(self) -> Iterable[Any]:
        """Return the loader that each validation reads to its end."""

    def evaluate_batch(self, batch: Any, batch_idx: int) -> Mapping[str, Any]:
        """Return one validation batch's metrics. An override may leave out `batch_idx`."""
        raise NotImplementedError

    def evaluate_full_dataset(self, data_loader: Any) -> Mapping[str, Any]:
        """Return the metrics of the whole validation set. Move its batches with `context.to_device`."""
        raise NotImplementedError

    def evaluation_reducer(self) -> Reducer | Mapping[str, Reducer]:
        """Return how to combine the results of `evaluate_batch`: one reducer, or one for each metric."""
        return Reducer.AVG

    def build_callbacks(self) -> Mapping[str, PyTorchCallback]:
        """Return the callbacks in the order that they run. Their state is saved under these names."""
        return {}

    def get_batch_length(self, batch: Any) -> int:
        """Return a batch's number of records, its weight in a validation. By default the loader's count is used."""
        return data_length(batch)
