"""Reads one loader worker's share of an iterable dataset, and says with every batch where it is."""

import contextlib
import dataclasses
import enum
import functools
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from harness.seeds import derive_seed
from harness.training.data.fingerprint import fingerprint
from harness.training.data.stream import tell_pass
from harness.training.state.rng import GlobalRng
from trial_api import data_length
from trial_api._runtime import has_state_dict


class Signal(enum.Enum):
    REPLAYED = enum.auto()  # one more batch was read only to get past it
    DIFFERS = enum.auto()  # and it was not the batch that was trained on
    READY = enum.auto()
    BATCH = enum.auto()
    END = enum.auto()


@dataclass(frozen=True)
class Position:
    batches: int = 0
    exhausted: bool = False
    start: str = ""  # the dataset's fingerprint when the pass began
    probe: str = ""  # the fingerprint of the last batch whose number is a power of two
    state: Callable[[], dict[str, Any]] = dict  # the `state_dict` of the dataset and of its iterator
    earlier_sizes: Sequence[Sequence[int]] = ()  # up to which batch the batch size was which, if it has changed
    records: int = 0  # counted where the dataset makes the batches, whose size may be another after a resume

    def as_dict(self) -> dict[str, Any]:
        return {**vars(self), "state": self.state(), "earlier_sizes": list(self.earlier_sizes)}


class Header:
    """Goes with each batch. Not a dataclass, which memory pinning would take apart."""

    def __init__(self, worker: int, signal: Signal, position: Position) -> None:
        self.worker, self.signal, self.position = worker, signal, position


@dataclass(eq=False)
class IterableReader(IterableDataset[tuple[Header, Any]]):
    dataset: Iterable[Any]
    batch_size: int | None
    drop_last: bool
    collate: Callable[[Any], Any]
    seed: int
    device: torch.device
    outlives_passes: bool  # whether what a pass does to the dataset is there in the next
    pass_index: int = 0
    resume_at: list[dict[str, Any]] | None = None

    def __iter__(self) -> Iterator[tuple[Header, Any]]:
        info = get_worker_info()
        worker = info.id if info else 0
        saved = self.resume_at[worker] if self.resume_at else None
        pass_index = self.pass_index
        self.pass_index, self.resume_at = pass_index + 1, None  # a persistent worker hears of no new pass
        return _Pass(self, worker, pass_index).messages(saved)


class _Pass:
    def __init__(self, reader: IterableReader, worker: int, index: int) -> None:
        self._reader = reader
        self._dataset: Any = reader.dataset
        self._worker = worker
        self._index = index
        self._in_worker = get_worker_info() is not None
        self._rng = GlobalRng(None if self._in_worker else reader.device)
        self._records: Any = None
        self._position = Position()
        self._final_state: dict[str, Any] = {}  # of a pass that had ended before the resume

    def messages(self, saved: dict[str, Any] | None) -> Iterator[tuple[Header, Any]]:
        tell_pass(self._dataset, self._index)
        if saved is None:
            self._open()
        else:
            for signal in self._resume(saved):
                yield Header(self._worker, signal, Position()), None
        yield self._header(Signal.READY), None
        while batch := self._read(collate=True):
            yield self._header(Signal.BATCH), batch[0]
        yield self._header(Signal.END), None

    def _resume(self, saved: dict[str, Any]) -> Iterator[Signal]:
        state = saved["state"]
        if "dataset" in state:
            self._dataset.load_state_dict(state["dataset"])
        elif self._reader.outlives_passes and fingerprint(self._dataset) != saved["start"]:
            # The dataset remembers earlier passes, as one with its own counter or generator does.
            for index in range(self._index):
                earlier = _Pass(self._reader, self._worker, index)
                tell_pass(self._dataset, index)
                earlier._open()
                while earlier._read(collate=False):
                    yield Signal.REPLAYED
            tell_pass(self._dataset, self._index)
        if state:
            if saved["exhausted"]:
                self._final_state = state
            else:
                self._open()
                if "iterator" in state:
                    self._records.load_state_dict(state["iterator"])
            known = saved["batches"], saved["exhausted"], saved["start"], saved["probe"]
            self._position = Position(*known, records=saved.get("records", 0))
            return
        self._open()
        self._position = dataclasses.replace(self._position, earlier_sizes=saved.get("earlier_sizes", ()))
        unit = "records" if saved.get("records") and not self._reader.batch_size else "batches"
        while getattr(self._position, unit) < saved[unit] and self._read(collate=False):
            yield Signal.REPLAYED
        is_rebatched = self._position.batches != saved["batches"]
        if getattr(self._position, unit) != saved[unit] or not (is_rebatched or self._position.probe == saved["probe"]):
            yield Signal.DIFFERS

    def _seeded(self, label: int | str) -> contextlib.AbstractContextManager[None]:
        seed = derive_seed(self._reader.seed, "iterable", self._index, self._worker, label)
        if not self._in_worker:
            return self._rng.preserved(seed)
        self._rng.seed(seed)
        return contextlib.nullcontext()

    def _open(self) -> None:
        self._position = Position(start="" if has_state_dict(self._dataset) else fingerprint(self._dataset))
        with self._seeded("open"):
            self._records = iter(self._dataset)

    def _read(self, collate: bool) -> list[Any]:
        """The next batch as a list of one, or an empty list at the end."""
        reader, position = self._reader, self._position
        if position.exhausted:
            return []
        wanted = next(
            (size for until, size in position.earlier_sizes if position.batches < until), reader.batch_size or 1
        )
        with self._seeded(position.batches):
            records = list(itertools.islice(self._records, wanted))
            exhausted = len(records) < wanted
            if not records or (exhausted and reader.drop_last):
                self._position = dataclasses.replace(position, exhausted=True)
                return []
            number = position.batches + 1
            probe = fingerprint(records) if number.bit_count() == 1 else position.probe
            count = 0 if reader.batch_size else position.records + _length_of(records[0])
            self._position = Position(number, exhausted, position.start, probe, dict, position.earlier_sizes, count)
            return [reader.collate(records if reader.batch_size else records[0]) if collate else None]

    def _header(self, signal: Signal) -> Header:
        holders = {"dataset": self._dataset, "iterator": None if self._records is self._dataset else self._records}
        stateful = {name: holder for name, holder in holders.items() if has_state_dict(holder)}

        def capture() -> dict[str, Any]:
            return self._final_state | {name: holder.state_dict() for name, holder in stateful.items()}

        # A worker reads ahead, so its state is copied now. This process does not, so it can wait for a save.
        state = functools.partial(pickle.loads, pickle.dumps(capture())) if self._in_worker else capture
        return Header(self._worker, signal, dataclasses.replace(self._position, state=state))


def _length_of(batch: Any) -> int:
    try:
        return data_length(batch) or 1
    except TypeError:
        return 1
