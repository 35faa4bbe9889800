"""Asks the trial for its loaders, and decides how each is read."""

import contextlib
import copy
import logging
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset

from harness.runtime.data.indexed import IndexedStream, sampler_chain
from harness.runtime.data.iterated import IteratedStream
from harness.runtime.data.loader_workers import WorkerInit
from harness.runtime.data.stream import TrainingStream, is_plain_loader
from trial_api import DataLoader, PyTorchTrial, TrialError
from trial_api._run import Run
from trial_api._stateful import has_state_dict
from trial_api.samplers import SkipSampler

_log = logging.getLogger("harness")


class Loaders:
    def __init__(self, trial: PyTorchTrial, run: Run) -> None:
        training = _checked(trial.build_training_data_loader(), "build_training_data_loader")
        self.epoch_length = _length(training)
        self.stream = _stream(training, run)
        # An iterable's whole state is the stream's business. These are fetched by index.
        indexed = training if isinstance(self.stream, IndexedStream) else None
        self.indexed_dataset = getattr(indexed, "dataset", None)
        self.collate_fn = getattr(indexed, "collate_fn", None)
        self.fetches_in_workers = bool(getattr(indexed, "num_workers", 0))
        self.dataset_is_saved = has_state_dict(self.indexed_dataset) and not self.fetches_in_workers
        self._validation = _checked(trial.build_validation_data_loader(), "build_validation_data_loader")

    @contextlib.contextmanager
    def validation(self) -> Iterator[Iterable[Any]]:
        """The validation loader, carrying nothing over from earlier validations, which a resume would lose."""
        loader = self._validation
        if not is_plain_loader(loader):
            yield loader
            return
        loader = copy.copy(loader)
        vars(loader).update(persistent_workers=False, worker_init_fn=WorkerInit(loader.worker_init_fn))
        generators = [getattr(owner, "generator", None) for owner in (loader, *sampler_chain(loader))]
        states = [(each, each.get_state()) for each in generators if isinstance(each, torch.Generator)]
        yield loader
        for generator, state in states:
            generator.set_state(state)


def _checked(loader: Any, method: str) -> Iterable[Any]:
    if not isinstance(loader, Iterable):
        raise TrialError(f"{method} returned a {type(loader).__name__}. Return a DataLoader.")
    return loader


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def _stream(loader: Iterable[Any], run: Run) -> TrainingStream:
    skips = is_plain_loader(loader) and any(isinstance(sampler, SkipSampler) for sampler in sampler_chain(loader))
    unchecked = not run.reproducibility_checks and not isinstance(loader, DataLoader)
    # Determined's trials do their own skipping this way. Skipping for them as well would lose data.
    positions_itself = run.initial_batch_was_read and (skips or unchecked)
    if positions_itself and run.initial_batch:
        _log.info("The trial asked for get_initial_batch(), so its training loader is left to skip by itself.")
    if is_plain_loader(loader) and not isinstance(loader.dataset, IterableDataset):
        return IndexedStream(loader, run.seed, positions_itself)
    return IteratedStream(loader, run.seed, positions_itself, run.backend.device)
