"""Batches from a dataset with indices. A resume skips indices and fetches none of their records."""

import contextlib
import copy
import itertools
import logging
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from harness.ranks import Ranks
from harness.seeds import derive_seed
from harness.training.attributes.inventory import COLLATE, DATASET, SAMPLER, TRAINING_DATA
from harness.training.attributes.tracker import AttributeTracker, Changes
from harness.training.data.fingerprint import fingerprint
from harness.training.data.loader_workers import worker_seeds
from harness.training.data.private_generators import SeededIndices, SeededWorker
from harness.training.data.stream import END, TrainingStream, length_of, set_epoch
from harness.training.state.rng import PrivateRng
from trial_api._runtime import (
    get_state,
    has_state_dict,
    is_stateful,
    plain_loader_like,
    set_state,
    torch_internals,
)

_log = logging.getLogger("harness")
_READ_AHEAD = 256


def sampler_chain(loader: DataLoader[Any]) -> list[Any]:
    """Return the loader's sampler and those that it wraps, outermost first."""
    chain = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    while True:
        inner = getattr(chain[-1], "batch_sampler", None)
        inner = getattr(chain[-1], "sampler", None) if inner is None else inner
        if inner is None or any(inner is sampler for sampler in chain):
            return chain
        chain.append(inner)


class _SwappableSampler:
    """The sampler that torch sees. Swapping its contents lets persistent workers outlive a pass."""

    items: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.items


class IndexedStream(TrainingStream):
    def __init__(
        self,
        loader: DataLoader[Any],
        seed: int,
        ranks: Ranks,
        attributes: AttributeTracker,
        positions_itself: bool,
        shards_itself: bool,
    ) -> None:
        super().__init__(seed, ranks, attributes, positions_itself, shards_itself)
        self._stride = 1 if shards_itself else ranks.size  # the number of ranks that take the batches in turn
        self._wait = ranks.rank % self._stride  # the number of other ranks' batches before this rank's next
        self._checks_order = self.is_staggered = self._stride > 1
        self._first_drawn: Any = None
        self._length = length_of(loader)
        self._samplers = sampler_chain(loader)
        generators = [getattr(sampler, "generator", None) for sampler in self._samplers]
        self._stateful = [thing for thing in (*self._samplers, *generators) if is_stateful(thing)]
        self._is_batched = loader.batch_sampler is not None
        # Swapping generators costs more than a small batch. Only samplers known to be stateless may run ahead.
        self._are_torchs = all(type(sampler).__module__.startswith("torch.") for sampler in self._samplers)
        are_known = all(type(sampler).__module__.startswith(("torch.", "accelerate.")) for sampler in self._samplers)
        self._read_ahead = _READ_AHEAD if are_known and not self._stateful else 1
        self._sampler = _SwappableSampler()
        sampling = (
            {"batch_sampler": self._sampler} if self._is_batched else {"sampler": self._sampler, "batch_size": None}
        )
        self._worker = worker = SeededWorker(loader, attributes.inventory)
        fetching = {"worker_init_fn": worker.start, "collate_fn": worker.collate} if loader.num_workers else {}
        self._loader = plain_loader_like(loader, **fetching, **sampling)
        self._watched_fetch: contextlib.ExitStack | None = None
        self._batches: Iterator[Any] | None = None
        self._requested: deque[tuple[int, int]] = deque()  # after each batch: the records, and the batches drawn
        self._records = 0  # of this pass, up to this rank's last batch, whichever rank they went to
        self._drawn = self._consumed = 0
        self._end_of_pass = 0, 0  # the pass's records, and the wait that carries over
        self._last_drawn: deque[Any] = deque(maxlen=_READ_AHEAD)
        self._is_inherited = False
        self._pass_start: dict[str, Any] = {}
        self._is_drained = False  # whether the sampler has reached the end of this pass
        self._saved_read_ahead: dict[str, Any] | None = None

    def next_batch(self) -> Any:
        while (batch := self.next_of_pass()) is END:
            self._next_pass()
        return batch

    def next_of_pass(self) -> Any:
        if self._batches is None:
            self._batches = self._fetch(*self._begin_pass(self._pass))
        if (batch := next(self._batches, END)) is END:
            self._records, self._wait = self._end_of_pass
            return END
        self._records, self._consumed = self._requested.popleft()
        self._wait, self._saved_read_ahead = self._stride - 1, None
        if self._watched_fetch is not None:
            self._watched_fetch.close()
            self._watched_fetch = None
        if self._checks_order:
            self._check_order()
        return batch

    def state_dict(self) -> dict[str, Any]:
        state = {
            "kind": "indexed",
            "pass": self._pass,
            "records": self._records,
            "pass_start": self._pass_start,
            "lead": self._saved_read_ahead or self._read_ahead_state(),
            "at_fork": self._at_fork,
        }
        return state | {"wait": self._wait} if self._stride > 1 else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pass = state["pass"]
        if state["kind"] != "indexed":
            self._restart_pass("the checkpoint was saved with an iterable dataset")
            return
        self._records, self._pass_start = state["records"], state["pass_start"]
        self._saved_read_ahead, self._is_inherited = state["lead"], "is_inherited" in state
        self._load_fork(state)
        self._wait = state.get("wait", self._wait) % self._stride

    def inherit(self, states: Sequence[dict[str, Any]], notes: list[str]) -> dict[str, Any]:
        state = states[-1]  # the last rank had the last batch
        if state["kind"] != "indexed":
            return state
        was_round_robin = len(states) == 1 or "wait" in state
        state = state | {"wait": self._wait, "is_inherited": True}
        if state["lead"] and (state["lead"]["batches"] or state["lead"]["is_drained"]):
            state["lead"] = None  # it counts batches of the old size
            if any(map(has_state_dict, self._stateful)):
                notes.append("The sampler goes on from its state at the start of this pass, without later updates.")
        shares = self._ranks.size // self._stride
        if was_round_robin and shares == 1:
            return state
        total = state["records"] if was_round_robin else sum(each["records"] for each in states)
        again = f", and {total % shares} records are read again" if total % shares else ""
        notes.append(
            f"The loader shards itself, so each rank goes on at record {total // shares} of its share{again}. That is "
            "the right place if the ranks take turns in one order, as they do with a DistributedSampler."
        )
        return state | {"records": total // shares, "lead": None}

    def catch_up(self) -> Iterator[str]:
        if self._batches_to_skip:
            yield from self._skip_batches()
            return
        if self._records == 0 or self._positions_itself:
            self._forks_as_saved = False
            return
        saved_start, latest = self._pass_start, self._attributes.capture(TRAINING_DATA)
        is_format_1 = "attributes" not in saved_start
        if is_format_1 and self._loader.num_workers and self._attributes.has_generators(DATASET, COLLATE):
            self.departure = "the dataset's own generators are now seeded for each batch, as they were not at the save"
        if self._needs_earlier_passes(saved_start):
            if not is_format_1:
                self._attributes.reset([SAMPLER])
            for earlier in range(self._pass):
                yield f"Drawing the sampler's earlier passes again: {earlier} of {self._pass}."
                indices, rng = self._begin_pass(earlier)
                with rng.in_use():
                    deque(indices, maxlen=0)
        if not is_format_1:
            self._attributes.restore(saved_start["attributes"], TRAINING_DATA)
            self._set_epoch(self._pass)
        self._set_state(saved_start["samplers"], saved_start.get("attributes"))
        indices, rng = self._begin_pass(self._pass, None if is_format_1 else saved_start)
        with rng.in_use():
            indices = self._draw_read_ahead(self._skip_records(indices))
            if self._is_inherited and not self._are_torchs:  # On other ranks, it may have got further than here.
                latest = latest | {SAMPLER: self._attributes.capture([SAMPLER]).get(SAMPLER, {})}
            self._set_state((self._saved_read_ahead or {}).get("samplers", []), None if is_format_1 else latest)
        self._batches = self._fetch(indices, rng)

    def _set_state(self, states: list[Any], attributes: Changes | None) -> None:
        """Give the samplers their own states, and then all of the data its attributes."""
        self._attributes.look(TRAINING_DATA)
        for sampler, state in zip(self._stateful, states, strict=False):
            set_state(sampler, copy.deepcopy(state))
        if attributes is not None:
            self._attributes.note_loaded(attributes)
            self._attributes.restore(attributes, TRAINING_DATA)

    def _needs_earlier_passes(self, saved_start: dict[str, Any]) -> bool:
        """Return whether the sampler remembers earlier passes in a way that the checkpoint does not hold."""
        if "attributes" in saved_start:
            return bool(saved_start["misses_state"])
        self._set_epoch(self._pass)  # Format 1 has only a fingerprint of the samplers.
        now = fingerprint(self._samplers, ignoring=[self._loader.dataset, *self._stateful])
        return bool(now != saved_start["fingerprint"])

    def restores(self, root: str) -> bool:
        return not (self._positions_itself and root == SAMPLER)

    def close(self) -> None:
        self._batches = None
        torch_internals.persistent_iterator.replace(self._loader, None)

    def _check_order(self) -> None:
        """Warn if the ranks' samplers differ. This is a collective, after the first batch of a fresh start."""
        self._checks_order = False
        orders = self._ranks.allgather(self._first_drawn)
        if None not in orders and len(set(orders)) > 1:
            _log.warning(
                "The ranks' samplers give different orders, so their shares of an epoch overlap. Seed the sampler "
                "alike on all ranks, or, if it shards the data, call context.experimental.disable_auto_sharding()."
            )

    def _set_epoch(self, pass_index: int) -> None:
        for sampler in self._samplers:
            set_epoch(sampler, pass_index)

    def _begin_pass(
        self, pass_index: int, saved_start: dict[str, Any] | None = None
    ) -> tuple[Iterator[Any], PrivateRng]:
        if saved_start is None:
            self._set_epoch(pass_index)
        self._pass_start = saved_start or {
            "attributes": self._attributes.capture(TRAINING_DATA, thorough=pass_index.bit_count() == 1),
            "misses_state": self._attributes.misses_data_state(counts_caches=False),
            "samplers": [copy.deepcopy(get_state(sampler)) for sampler in self._stateful],
        }
        self._is_drained = False
        rng = PrivateRng(derive_seed(self._seed, "order", pass_index))
        with rng.in_use():
            return iter(self._samplers[0]), rng

    def _skip_records(self, indices: Iterator[Any]) -> Iterator[Any]:
        remaining, batcher = self._records, self._samplers[0]
        is_torchs = type(batcher) is BatchSampler
        if is_torchs and remaining % batcher.batch_size and remaining < (length_of(batcher.sampler) or 0):
            # With another batch size or rank count, the position may fall inside a batch. Form whole ones from it.
            order = itertools.islice(batcher.sampler, remaining - 1, None)
            next(order, None)  # This draws now, while the sampler is as it was at the start of the pass.
            return iter(BatchSampler(order, batcher.batch_size, batcher.drop_last))
        for batch in indices:
            records = batch if self._is_batched else [batch]
            if len(records) >= remaining:
                return itertools.chain([records[remaining:]], indices) if len(records) > remaining else indices
            remaining -= len(records)
        self._note_data_differs("sampler")
        return indices

    def _skip_batches(self) -> Iterator[str]:
        remaining = self._batches_to_skip * self._stride
        if self._read_ahead > 1 and self._length:  # torch's samplers forget each pass
            self._pass = (remaining - 1) // self._length
            remaining -= self._pass * self._length
        while True:
            indices, rng = self._begin_pass(self._pass)
            with rng.in_use():
                for batch in itertools.islice(indices, remaining):
                    self._records, remaining = self._records + self._size_of(batch), remaining - 1
            if not remaining:
                self._batches = self._fetch(indices, rng)
                return
            self._next_pass()
            yield f"Drawing the sampler's earlier passes: {remaining:,} batches to go."

    def _size_of(self, batch: Any) -> int:
        return len(batch) if self._is_batched else 1

    def _next_pass(self) -> None:
        if self._records == 0:
            raise self._no_batch_error()
        self.go_to_pass(self._pass + 1)

    def go_to_pass(self, index: int) -> None:
        self._pass, self._records, self._batches, self._saved_read_ahead = index, 0, None, None
        self._requested.clear()

    def _read_ahead_state(self) -> dict[str, Any] | None:
        """Return the samplers' lead over training, which workers cause. The trial may edit them meanwhile."""
        if self._read_ahead > 1:
            return None
        count, states = self._drawn - self._consumed, [get_state(sampler) for sampler in self._stateful]
        drawn = list(self._last_drawn)[-count:] if count else []
        are_plain = all(type(batch) is list and set(map(type, batch)) == {int} for batch in drawn)
        lead = {"batches": count, "is_drained": self._is_drained, "samplers": states}
        return lead | {"indices": drawn} if drawn and are_plain else lead

    def _draw_read_ahead(self, indices: Iterator[Any]) -> Iterator[Any]:
        lead = self._saved_read_ahead
        if lead is None:
            return indices
        ahead = list(itertools.islice(indices, lead["batches"] + lead["is_drained"]))
        if "indices" in lead and list(map(self._size_of, ahead)) == list(map(len, lead["indices"])):
            ahead = lead["indices"]  # They were drawn with the trial's edits up to then.
        return itertools.chain(ahead, indices)

    def _fetch(self, indices: Iterator[Any], rng: PrivateRng) -> Iterator[Any]:
        self._loader.generator = worker_seeds(self._seed, self._pass, self._loader.persistent_workers)
        self._drawn = self._consumed = 0
        self._sampler.items = self._requests(indices, rng)
        batches = self._iterate(self._loader)
        self._worker.names_its_state = False
        return batches

    def _requests(self, indices: Iterator[Any], rng: PrivateRng) -> Iterator[Any]:
        records, wait = self._records, self._wait
        while True:
            with rng.in_use():
                drawn = list(itertools.islice(indices, self._read_ahead))
            for batch in drawn:
                size = self._size_of(batch)
                self._drawn += 1
                self._last_drawn.append(batch)
                if self._checks_order and self._pass == records == 0:
                    self._first_drawn = fingerprint(batch)
                if not wait:
                    self._requested.append((records + size, self._drawn))
                    yield self._seeded(batch, records)
                records, wait = records + size, (wait - 1) % self._stride
            if len(drawn) < self._read_ahead:
                self._is_drained, self._end_of_pass = True, (records, wait)
                return

    def _seeded(self, batch: Any, records: int) -> Any:
        if not self._loader.num_workers:
            self._fetches += 1
            if self._fetches.bit_count() == 1:  # The sampler has drawn, so what changes now is the dataset's doing.
                self._watched_fetch = contextlib.ExitStack()
                self._watched_fetch.enter_context(self._attributes.reading_data())
            return batch  # fetched here and now, from the generators that a checkpoint saves
        own_share = [self._ranks.rank] if self._shards_itself and self._ranks.rank else []
        return SeededIndices(derive_seed(self._seed, "batch", self._pass, records, *own_share), batch)
