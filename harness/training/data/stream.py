import abc
import logging
import time
from collections.abc import Iterator, Sequence
from typing import Any, TypeGuard

from torch.utils.data import DataLoader, IterableDataset

from harness.ranks import Ranks
from harness.training.attributes.inventory import COLLATE, DATASET
from harness.training.attributes.tracker import AttributeTracker, Changes
from harness.training.data.loader_workers import iterate_keeping_workers
from trial_api import TrialError
from trial_api._runtime import torch_internals

_log = logging.getLogger("harness")
_PROGRESS_LINE_SECONDS = 5
END = object()  # stands for the batch after a pass's last
_COPIED_TO_WORKERS = (DATASET, COLLATE)


class TrainingStream(abc.ABC):
    """Yields a loader's batches, pass after pass. A pass begins only once the one before has been trained on.

    Unless the loader shards itself, the ranks take its batches in turn, and the turns carry over into the next pass.
    """

    def __init__(
        self, seed: int, ranks: Ranks, attributes: AttributeTracker, positions_itself: bool, shards_itself: bool
    ) -> None:
        self._ranks = ranks
        self._attributes = attributes
        self._shards_itself = shards_itself
        self._seed = seed
        self._positions_itself = positions_itself
        self.is_staggered = False  # whether each rank's position is that of its own last batch
        self._pass = 0
        self._batches_to_skip = 0
        self._fetches = 0  # The 1st, 2nd, 4th... are watched, to learn what the dataset caches.
        self.departure: str | None = None  # why the data does not go on as it would have without the resume
        self.doubt: str | None = None  # why it may not. The trial's edits to the data make a replay differ too.
        self._at_fork: Changes | None = None  # the dataset's attributes as the running workers got them
        self._forks_as_saved = self._has_workers = False

    def start_after(self, batches: int) -> None:
        """Make `catch_up` skip that many batches, for a checkpoint that has a count but no state of this stream."""
        self._batches_to_skip = 0 if self._positions_itself else batches

    @abc.abstractmethod
    def next_batch(self) -> Any: ...

    @abc.abstractmethod
    def next_of_pass(self) -> Any:
        """Return the next batch, or END if this pass has no more. It is for a loader that shards itself."""

    @abc.abstractmethod
    def go_to_pass(self, index: int) -> None:
        """Drop what is left of this pass, so that the next batch is the first of that one."""

    @abc.abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch handed out, however far workers have read ahead."""

    @abc.abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    @abc.abstractmethod
    def inherit(self, states: Sequence[dict[str, Any]], notes: list[str]) -> dict[str, Any]:
        """Return this rank's state, derived from the states that another number of ranks saved."""

    @abc.abstractmethod
    def catch_up(self) -> Iterator[str]:
        """Move to the loaded position, and yield progress messages on the way."""

    def catch_up_aloud(self) -> Iterator[None]:
        """Catch up, and log the progress now and then. The caller may stop at each yield."""
        next_line = 0.0
        for progress in self.catch_up():
            if time.monotonic() >= next_line:
                _log.info("%s", progress)
                next_line = time.monotonic() + _PROGRESS_LINE_SECONDS
            yield

    @abc.abstractmethod
    def restores(self, root: str) -> bool:
        """Return whether the saved attributes under that root suit the position at which this stream goes on."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def _no_batch_error(self) -> TrialError:
        if self._pass == 0:
            return TrialError("The training loader yields no batch. Check its dataset, batch size and drop_last.")
        return TrialError(
            f"The training loader yields no batch on pass {self._pass + 1}. "
            "Return something that can be iterated again and again, not a generator."
        )

    def _restart_pass(self, reason: str) -> None:
        self.departure = f"{reason}, so the data starts again from the beginning of its pass"

    def _note_data_differs(self, culprit: str) -> None:
        self.doubt = (
            f"the {culprit} does not repeat what it gave before. Have it draw only from the global generators or a "
            "seeded one, or give it state_dict and load_state_dict"
        )

    def _load_fork(self, state: dict[str, Any]) -> None:
        self._at_fork = state.get("at_fork")
        self._forks_as_saved = self._at_fork is not None

    def _iterate(self, loader: DataLoader[Any]) -> Iterator[Any]:
        """Start a pass. Workers see the dataset as it is when they start, so a resume gives them the same one."""
        has_workers, self._has_workers = self._has_workers, True
        if not loader.num_workers or (loader.persistent_workers and has_workers):
            return iterate_keeping_workers(loader)
        now = self._attributes.capture(_COPIED_TO_WORKERS)
        if not self._forks_as_saved:
            self._at_fork = now
            return iterate_keeping_workers(loader)
        self._forks_as_saved = False
        self._attributes.restore(self._at_fork or {}, _COPIED_TO_WORKERS)
        batches = iterate_keeping_workers(loader)
        self._attributes.restore(now, _COPIED_TO_WORKERS)
        return batches


def has_indices(loader: object) -> TypeGuard[DataLoader[Any]]:
    """Return whether it is a plain loader whose sampler gives indices, as opposed to one of an iterable dataset."""
    return is_plain_loader(loader) and not isinstance(loader.dataset, IterableDataset)


def is_plain_loader(loader: Any) -> TypeGuard[DataLoader[Any]]:
    """Return whether torch's own code iterates it, so that an equal loader can be built from its attributes."""
    kind = type(loader)
    if not issubclass(kind, DataLoader) or kind.__iter__ is not DataLoader.__iter__:
        return False
    return torch_internals.loader_iterator_factory(kind) is torch_internals.loader_iterator_factory(DataLoader)


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def set_epoch(thing: Any, pass_index: int) -> None:
    if callable(getattr(thing, "set_epoch", None)):
        thing.set_epoch(pass_index)
