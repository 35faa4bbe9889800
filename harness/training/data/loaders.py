"""Asks the trial for its loaders, and decides how each is read."""

import contextlib
import copy
import functools
import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from harness.ranks import Ranks
from harness.seeds import derive_seed
from harness.training.attributes.inventory import COLLATE, DATASET, SAMPLER, VALIDATION
from harness.training.attributes.tracker import AttributeTracker
from harness.training.data.indexed import IndexedStream, sampler_chain
from harness.training.data.iterated import IteratedStream
from harness.training.data.loader_workers import WorkerInit
from harness.training.data.private_generators import seed_the_unseeded
from harness.training.data.sharding import is_self_managed, shards_itself, share_of
from harness.training.data.stream import TrainingStream, has_indices, is_plain_loader, length_of
from harness.training.state.rng import PrivateRng
from trial_api import PyTorchTrial, TrialError
from trial_api._runtime import Run, has_state_dict
from trial_api.samplers import SkipSampler

_log = logging.getLogger("harness")


class CountedBatch(NamedTuple):
    batch: Any
    records: int


def _collate_and_count(collate: Callable[[Any], Any], records: Any) -> CountedBatch | Any:
    """Collate, and count the records if they are a list. `__getitems__` may return any other form."""
    count = len(records) if isinstance(records, list) else None  # before `collate` can empty it
    return collate(records) if count is None else CountedBatch(collate(records), count)


class Loaders:
    def __init__(
        self, trial: PyTorchTrial, run: Run, ranks: Ranks, track: Callable[[dict[str, object]], AttributeTracker]
    ) -> None:
        """Build the loaders. `track` gets their objects as roots, and begins to track all of the trial's attributes."""
        self._training = training = _check_iterable(trial.build_training_data_loader(), "build_training_data_loader")
        self._is_sharded = shards_itself(training, run, ranks)
        self._validation = _check_iterable(trial.build_validation_data_loader(), "build_validation_data_loader")
        self._ranks = ranks
        self._shards_validation = ranks.size > 1 and not shards_itself(self._validation, run, ranks)
        self.attributes = track(roots_of(training) | {VALIDATION: self._validation})
        seed_the_unseeded(self.attributes.inventory, run.seed, ranks.rank)
        self.stream = _open_stream(training, run, ranks, self.attributes, self._is_sharded)
        # The stream saves an iterable's state, so this concerns only a dataset with indices.
        dataset = getattr(training, "dataset", None) if isinstance(self.stream, IndexedStream) else None
        self.stateful_dataset = dataset if has_state_dict(dataset) else None

    def validate_on(self, trial: PyTorchTrial, run: Run, split: str) -> None:
        """Put the loader of another split in the place of the validation data's."""
        if not callable(build := getattr(trial, method := f"build_{split}_data_loader", None)):
            known = [found[1] for name in dir(trial) if (found := re.fullmatch(r"build_(\w+)_data_loader", name))]
            raise TrialError(
                f"{type(trial).__name__} has no {method}(), so it has no split {split!r}, only {', '.join(known)}. "
                "Define that, or point its validation at other data with --config."
            )
        self._validation = _check_iterable(build(), method)
        self._shards_validation = self._ranks.size > 1 and not shards_itself(self._validation, run, self._ranks)

    def epoch_length(self) -> int | None:
        """Return the number of steps in a pass of the training loader as it is now. This is a collective."""
        length, ranks = self._ranks.broadcast(length_of(self._training)), self._ranks.size
        return length if self._is_sharded or not length else (length + ranks - 1) // ranks

    def validation_share(self, loader: Iterable[Any], seed: int) -> Iterable[Any]:
        """Return this rank's batches, as a collective. Each is a `CountedBatch` if the loader collates."""
        if is_plain_loader(loader) and loader.batch_sampler is not None:
            loader = copy.copy(loader)
            loader.collate_fn = functools.partial(_collate_and_count, loader.collate_fn)
        if self._ranks.size == 1:
            return loader
        rng = PrivateRng(derive_seed(seed, "order"))  # the ranks have to shuffle alike, whatever else each draws
        with rng.in_use():
            return _drawing_from(rng, iter(share_of(loader, self._ranks) if self._shards_validation else loader))

    @contextlib.contextmanager
    def validation(self) -> Iterator[Iterable[Any]]:
        """Yield the validation loader, with no state from earlier validations, which a resume would lose."""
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


def _drawing_from(rng: PrivateRng, batches: Iterator[Any]) -> Iterator[Any]:
    while True:
        with rng.in_use():
            drawn = list(itertools.islice(batches, 1))
        if not drawn:
            return
        yield drawn[0]


def _check_iterable(loader: Any, method: str) -> Iterable[Any]:
    if not isinstance(loader, Iterable):
        raise TrialError(f"{method} returned a {type(loader).__name__}. Return a DataLoader.")
    return loader


def roots_of(loader: Iterable[Any]) -> dict[str, object]:
    if not is_plain_loader(loader):
        return {DATASET: loader}
    return {DATASET: loader.dataset, COLLATE: loader.collate_fn, SAMPLER: sampler_chain(loader)[0]}


def _open_stream(
    loader: Iterable[Any], run: Run, ranks: Ranks, attributes: AttributeTracker, is_sharded: bool
) -> TrainingStream:
    skips = is_plain_loader(loader) and any(isinstance(sampler, SkipSampler) for sampler in sampler_chain(loader))
    # Determined's trials do their own skipping this way. Skipping for them as well would lose data.
    positions_itself = run.initial_batch_was_read and (skips or is_self_managed(loader, run))
    if positions_itself and run.initial_batch:
        _log.info("The trial asked for get_initial_batch(), so its training loader is left to skip by itself.")
    if has_indices(loader):
        return IndexedStream(loader, run.seed, ranks, attributes, positions_itself, is_sharded)
    return IteratedStream(loader, run.seed, run.backend.device, ranks, attributes, positions_itself, is_sharded)
