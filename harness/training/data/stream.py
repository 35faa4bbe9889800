import abc
import logging
from collections.abc import Iterator, Sequence
from typing import Any, TypeGuard

from torch.utils.data import DataLoader

from harness.ranks import Ranks
from trial_api import TrialError
from trial_api._runtime import torch_internals

_log = logging.getLogger("harness")


class TrainingStream(abc.ABC):
    """A loader's batches, pass after pass. Nothing of a pass is read before the last one has been trained on."""

    def __init__(self, seed: int, positions_itself: bool, ranks: Ranks, shards_itself: bool) -> None:
        """Unless the loader shards itself, its batches are dealt to the ranks in turn, from one pass into the next."""
        self._ranks = ranks
        self._shards_itself = shards_itself
        self._seed = seed
        self._positions_itself = positions_itself
        self.is_staggered = False  # whether each rank's position is that of its own last batch
        self._pass = 0
        self._batches_to_pass_over = 0

    def start_after(self, batches: int) -> None:
        """For a checkpoint that has a count of batches and no position of ours. `catch_up` gets there."""
        self._batches_to_pass_over = 0 if self._positions_itself else batches

    @abc.abstractmethod
    def next_batch(self) -> Any: ...

    @abc.abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out, however far workers have read ahead."""

    @abc.abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    @abc.abstractmethod
    def inherit(self, states: Sequence[dict[str, Any]], notes: list[str]) -> dict[str, Any]:
        """This rank's state, from those of another number of ranks."""

    @abc.abstractmethod
    def catch_up(self) -> Iterator[str]:
        """Move to the loaded position, saying now and then how far that has got."""

    @abc.abstractmethod
    def owned(self) -> list[object]:
        """The trial's objects whose state this stream looks after."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def _ran_dry(self) -> TrialError:
        if self._pass == 0:
            return TrialError("The training loader yields no batch. Check its dataset, batch size and drop_last.")
        return TrialError(
            f"The training loader yields no batch on pass {self._pass + 1}. "
            "Return something that can be iterated again and again, not a generator."
        )

    def _restart_pass(self, reason: str) -> None:
        _log.warning("%s, so the data starts again from the beginning of its pass.", reason)


def is_plain_loader(loader: Any) -> TypeGuard[DataLoader[Any]]:
    """Whether torch's own code iterates it, so that an equal loader can be built from its attributes."""
    kind = type(loader)
    if not issubclass(kind, DataLoader) or kind.__iter__ is not DataLoader.__iter__:
        return False
    return torch_internals.loader_iterator_factory(kind) is torch_internals.loader_iterator_factory(DataLoader)


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def warn_data_differs(culprit: str) -> None:
    _log.warning(
        "This resume is not exact: the %s does not repeat what it gave before. Have it draw only from "
        "the global generators or a seeded one, or give it state_dict and load_state_dict.",
        culprit,
    )


def tell_pass(thing: Any, pass_index: int) -> None:
    if callable(getattr(thing, "set_epoch", None)):
        thing.set_epoch(pass_index)
