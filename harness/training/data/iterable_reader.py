"""Reads one loader worker's share of an iterable dataset, and says with every batch where it is.

A resume reads the pass again from its start, unless the dataset's own state proves to bring back the same batches. The
proof is a sample: the state at an earlier batch of the pass, and the fingerprints of the few batches that followed it.
"""

import collections
import contextlib
import copy
import enum
import functools
import itertools
import pickle
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from harness.seeds import derive_seed
from harness.training.attributes.inventory import COLLATE, DATASET, TRAINING_DATA
from harness.training.attributes.tracker import AttributeTracker, Changes
from harness.training.data.fingerprint import batch_fingerprint, fingerprint
from harness.training.data.stream import set_epoch
from harness.training.state.rng import GlobalRng
from trial_api import data_length
from trial_api._runtime import has_state_dict

_BATCHES_SAMPLED = 4
_LANDMARKS = ("attributes", "misses_state", "sample", "growing_sample", "start")  # Format 1 has only the last.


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
        # This gives the dataset's attributes at the start of the pass, and the sample. It comes only when they are new.
        self.landmarks: Callable[[], dict[str, Any]] | None = None


@dataclass(eq=False)
class IterableReader(IterableDataset[tuple[Header, Any]]):
    dataset: Iterable[Any]
    batch_size: int | None
    drop_last: bool
    collate: Callable[[Any], Any]
    seed: int
    device: torch.device
    outlives_passes: bool  # whether a pass's changes to the dataset last into the next
    is_secret: Callable[[str], bool]
    attributes: AttributeTracker | None = None  # A worker makes its own.
    is_trusted: bool = True
    pass_index: int = 0
    resume_at: list[dict[str, Any]] | None = None

    def __iter__(self) -> Iterator[tuple[Header, Any]]:
        info = get_worker_info()
        worker = info.id if info else 0
        saved = self.resume_at[worker] if self.resume_at else None
        pass_index = self.pass_index
        self.pass_index, self.resume_at = pass_index + 1, None  # a persistent worker is not told of a new pass
        if self.attributes is None and (self.outlives_passes or saved is not None):
            roots = {DATASET: self.dataset, COLLATE: self.collate}
            self.attributes = AttributeTracker(roots, torch.device("cpu"), self.is_secret, hashes_large_values=False)
            self.attributes.is_trusted = self.is_trusted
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
        self._landmarks: dict[str, Any] = {}
        self._has_new_landmarks = True

    def messages(self, saved: dict[str, Any] | None) -> Iterator[tuple[Header, Any]]:
        if saved is None:
            self._landmarks = self._start_of_the_pass()
            set_epoch(self._dataset, self._index)
            self._open()
        else:
            for kind in self._resume(saved):
                yield Header(self._worker, kind, WorkerProgress()), None
        yield self._header(MessageKind.READY), None
        while batch := self._read(collate=True):
            self._take_sample(batch[0])
            yield self._header(MessageKind.BATCH), batch[0]
        yield self._header(MessageKind.END), None

    def _start_of_the_pass(self) -> dict[str, Any]:
        if (attributes := self._reader.attributes) is None:
            return {"attributes": {}, "misses_state": False}
        changes = attributes.capture(TRAINING_DATA, thorough=self._index.bit_count() == 1)
        return {"attributes": changes, "misses_state": attributes.misses_data_state(counts_caches=True)}

    def _take_sample(self, batch: Any) -> None:
        """Begin a sample after 1, 5, 17, 65... batches, which is seldom, and unlikely to be at the edge of a block."""
        landmarks, before = self._landmarks, self._progress.batches - 1
        if (sample := landmarks.get("growing_sample")) is not None:
            sample = sample | {"fingerprints": [*sample["fingerprints"], batch_fingerprint(batch)]}
            is_whole = len(sample["fingerprints"]) == _BATCHES_SAMPLED
            landmarks = landmarks | (
                {"sample": sample, "growing_sample": None} if is_whole else {"growing_sample": sample}
            )
        is_due = not before or (before >= 4 and before.bit_count() == 1 and before.bit_length() % 2)
        if is_due and (state := self._state_getter()()):
            position = {key: getattr(self._progress, key) for key in ("batches", "exhausted", "records")}
            landmarks = landmarks | {"growing_sample": position | {"state": copy.deepcopy(state), "fingerprints": []}}
        self._has_new_landmarks |= landmarks is not self._landmarks
        self._landmarks = landmarks

    def _resume(self, saved: dict[str, Any]) -> Iterator[MessageKind]:
        is_format_1 = "attributes" not in saved  # It has no sample, so its state is taken on trust.
        # A checkpoint has the attributes that the dataset had at the save only if it is read in this process.
        latest = None if is_format_1 or self._in_worker else self._attributes.capture(TRAINING_DATA)
        self._landmarks = {key: saved[key] for key in _LANDMARKS if key in saved}
        if saved["state"] and (is_format_1 or self._state_brings_back_the_sample(saved)):
            yield from self._load(saved, latest)
        elif (yield from self._replay(saved)):
            self._restore(latest)
        elif saved["state"]:  # The trial may have edited the dataset, so that only its latest state can be right.
            yield from self._load(saved, latest)
        else:
            self._restore(latest)
            yield MessageKind.DIFFERS

    @property
    def _attributes(self) -> AttributeTracker:
        assert self._reader.attributes is not None
        return self._reader.attributes

    def _restore(self, attributes: Changes | None) -> None:
        if attributes is not None:
            self._attributes.restore(attributes, TRAINING_DATA)

    def _rewind(self, saved: dict[str, Any], replays_earlier_passes: bool) -> Iterator[MessageKind]:
        """Put the dataset as it was at the start of the pass."""
        if "attributes" in saved:  # With format 1, a callback may have restored what the trial set on the dataset.
            self._attributes.reset(TRAINING_DATA)
        if replays_earlier_passes and self._reader.outlives_passes and self._needs_earlier_passes(saved):
            for index in range(self._index):
                earlier = _Pass(self._reader, self._worker, index)
                set_epoch(self._dataset, index)
                earlier._open()
                while earlier._read(collate=self._collating_has_state()):
                    yield MessageKind.REPLAYED
        self._restore(saved.get("attributes"))
        if "attributes" not in saved and not saved["state"]:
            self._landmarks = self._start_of_the_pass()  # The next checkpoint can do without the earlier passes.
        set_epoch(self._dataset, self._index)

    def _needs_earlier_passes(self, saved: dict[str, Any]) -> bool:
        if "attributes" in saved:
            return bool(saved["misses_state"])
        set_epoch(self._dataset, self._index)  # Format 1 has only a fingerprint of the dataset.
        return bool(fingerprint(self._dataset) != saved["start"])

    def _collating_has_state(self) -> bool:
        """Return whether a replay has to collate too. Outside a worker, the checkpoint holds that state."""
        return self._in_worker and any(node.root == COLLATE for node in self._attributes.inventory.compared)

    def _state_brings_back_the_sample(self, saved: dict[str, Any]) -> bool:
        if (sample := saved.get("sample")) is None:
            return False
        collections.deque(self._rewind(saved, replays_earlier_passes=False), maxlen=0)
        self._open_at(saved | copy.deepcopy(sample))
        read = (self._read(collate=True) for _ in sample["fingerprints"])
        return [batch_fingerprint(batch[0]) if batch else None for batch in read] == list(sample["fingerprints"])

    def _load(self, saved: dict[str, Any], latest: Changes | None) -> Iterator[MessageKind]:
        yield from self._rewind(saved, replays_earlier_passes="dataset" not in saved["state"])
        # A loader's own workers have to get the dataset as it was when the pass began.
        starts_workers = isinstance(self._dataset, DataLoader)
        self._restore(None if starts_workers else latest)
        self._open_at(saved)
        self._restore(latest if starts_workers else None)

    def _open_at(self, position: dict[str, Any]) -> None:
        state, self._records = position["state"], None
        if "dataset" in state:
            self._dataset.load_state_dict(state["dataset"])
        self._final_state = state if position["exhausted"] else {}
        if not position["exhausted"]:
            self._open()
            if "iterator" in state:
                self._records.load_state_dict(state["iterator"])
        known = {
            key: position[key]
            for key in ("batches", "exhausted", "probe", "earlier_sizes", "records")
            if key in position
        }
        self._progress = WorkerProgress(**known)

    def _replay(self, saved: dict[str, Any]) -> Generator[MessageKind, None, bool]:
        """Read the pass again up to the saved position, and return whether it gave the same batches."""
        self._records, self._final_state = None, {}
        yield from self._rewind(saved, replays_earlier_passes=True)
        self._open()
        self._progress = replace(self._progress, earlier_sizes=saved.get("earlier_sizes", ()))
        unit = "records" if saved.get("records") and not self._reader.batch_size else "batches"
        collates = self._collating_has_state()
        while getattr(self._progress, unit) < saved[unit] and self._read(collates):
            yield MessageKind.REPLAYED
        is_rebatched = self._progress.batches != saved["batches"]
        is_same_data = is_rebatched or self._progress.probe == saved["probe"]
        return bool(getattr(self._progress, unit) == saved[unit] and is_same_data)

    def _seeded(self, label: int | str) -> contextlib.AbstractContextManager[None]:
        seed = derive_seed(self._reader.seed, "iterable", self._index, self._worker, label)
        if not self._in_worker:
            return self._rng.preserved(seed)
        self._rng.seed(seed)
        return contextlib.nullcontext()

    def _open(self) -> None:
        self._progress = WorkerProgress()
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

    def _state_getter(self) -> Callable[[], dict[str, Any]]:
        holders = {"dataset": self._dataset, "iterator": None if self._records is self._dataset else self._records}
        stateful = {name: holder for name, holder in holders.items() if has_state_dict(holder)}
        return lambda: self._final_state | {name: holder.state_dict() for name, holder in stateful.items()}

    def _header(self, kind: MessageKind) -> Header:
        header = Header(self._worker, kind, replace(self._progress, state=self._for_a_save(self._state_getter())))
        if self._has_new_landmarks:
            header.landmarks, self._has_new_landmarks = self._for_a_save(self._landmarks.copy), False
        return header

    def _for_a_save(self, get: Callable[[], dict[str, Any]]) -> Callable[[], dict[str, Any]]:
        """Return a getter of the state for a later save. A loader worker reads ahead, so there it is copied now."""
        return functools.partial(pickle.loads, pickle.dumps(get())) if self._in_worker else get


def _length_of(batch: Any) -> int:
    try:
        return data_length(batch) or 1
    except TypeError:
        return 1
