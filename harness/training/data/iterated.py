"""Batches from anything that can only be iterated. A resume uses its `state_dict`, or else reads up to the spot."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from harness.ranks import Ranks
from harness.training.attributes.inventory import TRAINING_DATA
from harness.training.attributes.tracker import AttributeTracker
from harness.training.data.fingerprint import is_same_on_all_ranks
from harness.training.data.iterable_reader import Header, IterableReader, MessageKind, WorkerProgress
from harness.training.data.loader_workers import WorkerInit, worker_seeds
from harness.training.data.stream import END, TrainingStream, is_plain_loader, length_of
from trial_api import TrialError
from trial_api._runtime import plain_loader_like, torch_internals

_log = logging.getLogger("harness")


def _identity(item: Any) -> Any:
    return item


class _ReaderInit(WorkerInit):
    def __call__(self, worker_id: int) -> None:
        # Datasets and init functions shard through `get_worker_info().dataset`, so that must be the trial's.
        info: Any = get_worker_info()
        object.__setattr__(info, "dataset", info.dataset.dataset)
        super().__call__(worker_id)


class IteratedStream(TrainingStream):
    def __init__(
        self,
        loader: Iterable[Any],
        seed: int,
        device: torch.device,
        ranks: Ranks,
        attributes: AttributeTracker,
        positions_itself: bool,
        shards_itself: bool,
    ) -> None:
        super().__init__(seed, ranks, attributes, positions_itself, shards_itself)
        # Whether every rank reads all batches and keeps its share. It is None until the first batch tells.
        self._is_round_robin = False if shards_itself or ranks.size == 1 else None
        self._checks_sharding = shards_itself
        self._has_length = length_of(loader) is not None
        self._is_inherited = self._was_resharded = False
        self._source: Iterable[Any]
        if is_plain_loader(loader):
            dataset: Any = loader.dataset
            self._workers = loader.num_workers
            outlives = loader.persistent_workers or not loader.num_workers
            self._reader = IterableReader(
                dataset,
                loader.batch_size,
                loader.drop_last,
                loader.collate_fn,
                seed,
                device,
                outlives,
                attributes.is_secret,
            )
            self._source = plain_loader_like(
                loader,
                dataset=self._reader,
                batch_size=None,
                collate_fn=_identity,
                worker_init_fn=_ReaderInit(loader.worker_init_fn),
            )
        else:
            self._workers = 0
            if isinstance(loader, DataLoader):
                # Its workers cannot be reseeded for each batch, so a replay needs new ones for each pass.
                vars(loader)["persistent_workers"] = False
            self._reader = IterableReader(loader, None, False, _identity, seed, device, True, attributes.is_secret)
            self._source = self._reader
        self._reader.attributes = None if self._workers else attributes
        self._messages: Iterator[Any] | None = None
        self._inboxes: list[deque[Any]] = [deque() for _ in range(self._workers or 1)]
        self._turns: deque[int] = deque()  # the workers with batches left, next one first
        self._progress: dict[int, WorkerProgress] = {}
        self._landmarks: dict[int, Callable[[], dict[str, Any]]] = {}
        self._saved: dict[str, Any] | None = None

    def next_batch(self) -> Any:
        batch = self._now_and_then_watched(self._read)
        if self._checks_sharding:
            self._check_sharding(batch)
        if self._is_round_robin is None:
            self._is_round_robin = self._detect_round_robin(batch)
        if not self._is_round_robin:
            return batch
        for rank in range(1, self._ranks.size):
            later = self._read()
            if rank == self._ranks.rank:
                batch = later
        return batch

    def next_of_pass(self) -> Any:
        return self._now_and_then_watched(self._read_in_pass)

    def go_to_pass(self, index: int) -> None:
        self._pass, self._messages, self._saved = index, None, None
        for inbox in self._inboxes:
            inbox.clear()

    def _now_and_then_watched(self, read: Callable[[], Any]) -> Any:
        self._fetches += 1
        if self._fetches.bit_count() > 1:
            return read()
        with self._attributes.reading_data():
            return read()

    def _check_sharding(self, batch: Any) -> None:
        self._checks_sharding = False
        if is_same_on_all_ranks(batch, self._ranks):
            _log.warning(
                "The trial says that its iterable dataset shards itself, but every rank got the same batch. An "
                "iterable draws the same random numbers on all ranks, so have it use context.distributed.rank."
            )

    def _detect_round_robin(self, batch: Any) -> bool:
        if is_same_on_all_ranks(batch, self._ranks):
            _log.info("Each rank reads the whole iterable dataset and keeps its share. Sharding it by rank is faster.")
            return True
        if self._has_length:
            raise TrialError(
                "The training loader gives each rank other batches, and its length was taken for that of all ranks "
                "together. If it shards the data, call context.experimental.disable_auto_sharding(). If not, seed it."
            )
        if self._is_inherited:
            _log.warning(
                "The iterable dataset shards itself, so its position on other ranks may skip or repeat records."
            )
        return False

    def _read(self) -> Any:
        while (batch := self._read_in_pass()) is END:
            if not any(progress.batches for progress in self._progress.values()):
                raise self._no_batch_error()
            self.go_to_pass(self._pass + 1)
        return batch

    def _read_in_pass(self) -> Any:
        if self._messages is None:
            deque(self._begin_pass(), maxlen=0)
        while self._turns:
            header, batch = self._receive(self._turns[0])
            self._note_progress(header)
            if header.kind is MessageKind.BATCH:
                self._turns.rotate(-1)
                return batch
            self._turns.popleft()
        assert self._messages is not None
        deque(self._messages, maxlen=0)  # lets torch end the pass
        return END

    def _note_progress(self, header: Header) -> None:
        self._progress[header.worker] = header.progress
        if header.landmarks is not None:
            self._landmarks[header.worker] = header.landmarks

    def state_dict(self) -> dict[str, Any]:
        return self._saved or {
            "kind": "iterated",
            "pass": self._pass,
            "workers": self._workers,
            "batch_size": self._reader.batch_size,
            "is_dealt": self._is_round_robin,
            "turns": list(self._turns),
            "positions": [
                each.as_dict() | self._landmarks[worker]() for worker, each in sorted(self._progress.items())
            ],
            "at_fork": self._at_fork,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pass = state["pass"]
        if state["kind"] != "iterated":
            self._restart_pass("the checkpoint was saved with an indexed dataset")
        elif len(state["positions"]) not in (0, len(self._inboxes)):
            self._restart_pass(f"the iterable dataset was read by {state['workers']} workers, not {self._workers}")
        elif state["positions"] and not self._positions_itself:
            self._saved = self._with_current_batch_size(state)
            self._load_fork(state)
            self._is_round_robin = state.get("is_dealt") if self._is_round_robin is None else self._is_round_robin

    def inherit(self, states: Sequence[dict[str, Any]], notes: list[str]) -> dict[str, Any]:
        state, ranks = states[0], self._ranks.size
        if state["kind"] != "iterated":
            return state
        if (len(states) > 1 and not state["is_dealt"]) or (ranks > 1 and self._shards_itself):
            notes.append("The iterable dataset shards itself, so the data starts again from the beginning of its pass.")
            self._was_resharded = True
            return state | {"positions": []}
        self._is_inherited = True
        at_one_global_size = self._reader.batch_size and self._reader.batch_size * ranks // len(states)
        return {"batch_size": at_one_global_size} | state | {"is_dealt": None}

    def _with_current_batch_size(self, state: dict[str, Any]) -> dict[str, Any]:
        """Record the saved batch size: a replay must form the same batches to draw alike and end at the same record."""
        before, now = state.get("batch_size"), self._reader.batch_size
        if not (before and now) or before == now:
            return state
        positions = [
            p | {"earlier_sizes": [*p.get("earlier_sizes", ()), [p["batches"], before]]} for p in state["positions"]
        ]
        return state | {"batch_size": now, "positions": positions}

    def catch_up(self) -> Iterator[str]:
        if self.departure or self._was_resharded:
            self._attributes.reset(TRAINING_DATA)  # They are from the middle of the pass, which starts again.
        for done in range(1, self._batches_to_skip + 1):
            self.next_batch()
            yield f"Replaying the iterable dataset: {done:,} of {self._batches_to_skip:,} batches."
        if self._saved is not None:
            total = sum(position["batches"] for position in self._saved["positions"])
            for replayed in self._begin_pass():
                goal = f" of {total:,}" if replayed <= total else ""
                yield f"Replaying the iterable dataset, as no state_dict restores it: {replayed:,}{goal} batches."

    def restores(self, root: str) -> bool:
        return not (self._positions_itself and root in TRAINING_DATA)

    def close(self) -> None:
        self._messages = None
        if is_plain_loader(self._source):
            torch_internals.persistent_iterator.replace(self._source, None)

    def _begin_pass(self) -> Iterator[int]:
        """Start the workers and wait until each is in place, yielding the count of batches replayed."""
        self._reader.pass_index = self._pass
        self._reader.is_trusted = self._attributes.is_trusted
        self._reader.resume_at = self._saved["positions"] if self._saved else None
        if is_plain_loader(self._source):
            self._source.generator = worker_seeds(self._seed, self._pass, self._source.persistent_workers)
        self._messages = self._iterate(self._source) if is_plain_loader(self._source) else iter(self._source)
        waiting, replayed = deque(range(len(self._inboxes))), 0
        while waiting:
            header, _ = self._receive(waiting.popleft())
            if header.kind is MessageKind.READY:
                self._note_progress(header)
                continue
            waiting.append(header.worker)
            if header.kind is MessageKind.DIFFERS:
                self._note_data_differs("iterable dataset")
            else:
                replayed += 1
                yield replayed
        self._turns = deque(range(len(self._inboxes)))
        if self._saved:
            ended = [worker for worker in self._turns if worker not in self._saved["turns"]]
            for worker in ended:
                while self._receive(worker)[0].kind is not MessageKind.END:
                    pass
            self._turns, self._saved = deque(self._saved["turns"]), None

    def _receive(self, worker: int) -> tuple[Header, Any]:
        # torch always starts with worker 0, while a resume may have to start with another.
        assert self._messages is not None
        while not self._inboxes[worker]:
            header, batch = next(self._messages)
            self._inboxes[header.worker].append((header, batch))
        message: tuple[Header, Any] = self._inboxes[worker].popleft()
        return message
