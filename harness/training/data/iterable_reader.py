"""Reads one loader worker's share of an iterable dataset, and says with every batch where it is."""

import contextlib
import enum
import functools
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from harness.seeds import derive_seed
from harness.training.data.fingerprint import fingerprint
from harness.training.data.stream import set_epoch
from harness.training.state.rng import GlobalRng
from trial_api import data_length
from trial_api._runtime import has_state_dict


class MessageKind(enum.Enum):
    REPLAYED = enum.auto()  # a batch was read only to get past it
    DIFFERS = enum.auto()  # the replay did not give the batches that were trained on
    READY = enum.auto()
    BATCH = enum.auto()
    END = enum.auto()


@dataclass(frozen=True)
class WorkerProgress:
    batches: int = 0
    exhausted: bool = False
    start: str = ""  # the dataset's fingerprint when the pass began
    probe: str = ""  # the fingerprint of the last batch whose number is a power of two
    state: Callable[[], dict[str, Any]] = dict  # the `state_dict` of the dataset and of its iterator
    earlier_sizes: Sequence[Sequence[int]] = ()  # (last batch, batch size) for each earlier batch size
    records: int = 0  # counted only if the dataset makes the batches, whose size may change on a resume

    def as_dict(self) -> dict[str, Any]:
        return {**vars(self), "state": self.state(), "earlier_sizes": list(self.earlier_sizes)}


class Header:
    """Accompanies each batch. It is not a dataclass, since memory pinning would take that apart."""

    def __init__(self, worker: int, kind: MessageKind, progress: WorkerProgress) -> None:
        self.worker, self.kind, self.progress = worker, kind, progress


@dataclass(eq=False)
class IterableReader(IterableDataset[tuple[Header, Any]]):
    dataset: Iterable[Any]
    batch_size: int | None
    drop_last: bool
    collate: Callable[[Any], Any]
    seed: int
    device: torch.device
    outlives_passes: bool  # whether a pass's changes to the dataset last into the next
    pass_index: int = 0
    resume_at: list[dict[str, Any]] | None = None

    def __iter__(self) -> Iterator[tuple[Header, Any]]:
        info = get_worker_info()
        worker = info.id if info else 0
        saved = self.resume_at[worker] if self.resume_at else None
        pass_index = self.pass_index
        self.pass_index, self.resume_at = pass_index + 1, None  # a persistent worker is not told of a new pass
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
        self._progress = WorkerProgress()
        self._final_state: dict[str, Any] = {}  # of a pass that had ended before the resume

    def messages(self, saved: dict[str, Any] | None) -> Iterator[tuple[Header, Any]]:
        set_epoch(self._dataset, self._index)
        if saved is None:
            self._open()
        else:
            for kind in self._resume(saved):
                yield Header(self._worker, kind, WorkerProgress()), None
        yield self._header(MessageKind.READY), None
        while batch := self._read(collate=True):
            yield self._header(MessageKind.BATCH), batch[0]
        yield self._header(MessageKind.END), None

    def _resume(self, saved: dict[str, Any]) -> Iterator[MessageKind]:
        state = saved["state"]
        if "dataset" in state:
            self._dataset.load_state_dict(state["dataset"])
        elif self._reader.outlives_passes and fingerprint(self._dataset) != saved["start"]:
            # The dataset remembers earlier passes, as one with its own counter or generator does.
            for index in range(self._index):
                earlier = _Pass(self._reader, self._worker, index)
                set_epoch(self._dataset, index)
                earlier._open()
                while earlier._read(collate=False):
                    yield MessageKind.REPLAYED
            set_epoch(self._dataset, self._index)
        if state:
            if saved["exhausted"]:
                self._final_state = state
            else:
                self._open()
                if "iterator" in state:
                    self._records.load_state_dict(state["iterator"])
            known = saved["batches"], saved["exhausted"], saved["start"], saved["probe"]
            self._progress = WorkerProgress(*known, records=saved.get("records", 0))
            return
        self._open()
        self._progress = replace(self._progress, earlier_sizes=saved.get("earlier_sizes", ()))
        unit = "records" if saved.get("records") and not self._reader.batch_size else "batches"
        while getattr(self._progress, unit) < saved[unit] and self._read(collate=False):
            yield MessageKind.REPLAYED
        is_rebatched = self._progress.batches != saved["batches"]
        is_same_data = is_rebatched or self._progress.probe == saved["probe"]
        if getattr(self._progress, unit) != saved[unit] or not is_same_data:
            yield MessageKind.DIFFERS

    def _seeded(self, label: int | str) -> contextlib.AbstractContextManager[None]:
        seed = derive_seed(self._reader.seed, "iterable", self._index, self._worker, label)
        if not self._in_worker:
            return self._rng.preserved(seed)
        self._rng.seed(seed)
        return contextlib.nullcontext()

    def _open(self) -> None:
        self._progress = WorkerProgress(start="" if has_state_dict(self._dataset) else fingerprint(self._dataset))
        with self._seeded("open"):
            self._records = iter(self._dataset)

    def _read(self, collate: bool) -> list[Any]:
        """Return the next batch as a list of one, or an empty list at the end."""
        reader, progress = self._reader, self._progress
        if progress.exhausted:
            return []
        earlier_sizes = (size for until, size in progress.earlier_sizes if progress.batches < until)
        wanted = next(earlier_sizes, reader.batch_size or 1)
        with self._seeded(progress.batches):
            records = list(itertools.islice(self._records, wanted))
            exhausted = len(records) < wanted
            if not records or (exhausted and reader.drop_last):
                self._progress = replace(progress, exhausted=True)
                return []
            number = progress.batches + 1
            probe = fingerprint(records) if number.bit_count() == 1 else progress.probe
            count = 0 if reader.batch_size else progress.records + _length_of(records[0])
            self._progress = replace(progress, batches=number, exhausted=exhausted, probe=probe, records=count)
            return [reader.collate(records if reader.batch_size else records[0]) if collate else None]

    def _header(self, kind: MessageKind) -> Header:
        holders = {"dataset": self._dataset, "iterator": None if self._records is self._dataset else self._records}
        stateful = {name: holder for name, holder in holders.items() if has_state_dict(holder)}

        def capture() -> dict[str, Any]:
            return self._final_state | {name: holder.state_dict() for name, holder in stateful.items()}

        # A worker reads ahead, so its state is copied now. This process does not, so it can wait for a save.
        state = functools.partial(pickle.loads, pickle.dumps(capture())) if self._in_worker else capture
        return Header(self._worker, kind, replace(self._progress, state=state))


def _length_of(batch: Any) -> int:
    try:
        return data_length(batch) or 1
    except TypeError:
        return 1
