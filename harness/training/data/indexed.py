"""Batches from a dataset with indices. A resume skips indices and fetches none of their records."""

import copy
import itertools
import logging
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from harness.ranks import Ranks
from harness.seeds import derive_seed
from harness.training.data.fingerprint import fingerprint
from harness.training.data.loader_workers import WorkerInit, worker_seeds
from harness.training.data.stream import TrainingStream, length_of, set_epoch, warn_data_differs
from harness.training.state.rng import GlobalRng, PrivateRng
from trial_api._runtime import (
    Run,
    get_state,
    has_state_dict,
    is_stateful,
    plain_loader_like,
    set_state,
    torch_internals,
)

_log = logging.getLogger("harness")
_END = object()
_UNKNOWN_INDEX = "unknown"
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


def _seed_and_return(seed: int, indices: Any) -> Any:
    GlobalRng().seed(seed)
    return indices


class _SeededIndices:
    """Reseeds the loader worker that unpickles it, which it does just before fetching.

    Wrapping the dataset would do the same, but `get_worker_info().dataset` would no longer be the trial's.
    """

    def __init__(self, seed: int, indices: Any) -> None:
        self._arguments = seed, indices

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_and_return, self._arguments


class _SwappableSampler:
    """The sampler that torch sees. Swapping its contents lets persistent workers outlive a pass."""

    items: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.items


class IndexedStream(TrainingStream):
    def __init__(
        self, loader: DataLoader[Any], run: Run, ranks: Ranks, positions_itself: bool, shards_itself: bool
    ) -> None:
        super().__init__(run.seed, ranks, positions_itself, shards_itself)
        self._stride = 1 if shards_itself else ranks.size  # the number of ranks that take the batches in turn
        self._wait = ranks.rank % self._stride  # the number of other ranks' batches before this rank's next
        self._checks_order = self.is_staggered = self._stride > 1
        self._first_drawn: Any = None
        self._length = length_of(loader)
        self._samplers = sampler_chain(loader)
        self._stateful = [thing for thing in self.owned() if is_stateful(thing)]
        self._is_batched = loader.batch_sampler is not None
        # Swapping generators costs more than a small batch. Only torch's stateless samplers may run ahead.
        all_torch = all(type(sampler).__module__.startswith("torch.") for sampler in self._samplers)
        self._read_ahead = _READ_AHEAD if all_torch and not self._stateful else 1
        self._sampler = _SwappableSampler()
        sampling = (
            {"batch_sampler": self._sampler} if self._is_batched else {"sampler": self._sampler, "batch_size": None}
        )
        self._loader = plain_loader_like(loader, worker_init_fn=WorkerInit(loader.worker_init_fn), **sampling)
        self._batches: Iterator[Any] | None = None
        self._requested: deque[tuple[int, int, Any]] = deque()  # after each batch: records, batches drawn, last index
        self._records = 0  # of this pass, up to this rank's last batch, whichever rank they went to
        self._drawn = self._consumed = 0
        self._end_of_pass = 0, 0  # the pass's records, and the wait that carries over
        self._last_index: Any = None
        self._saved_last_index: str | None = None
        self._pass_start: dict[str, Any] = {}
        self._is_drained = False  # whether the sampler has reached the end of this pass
        self._saved_read_ahead: dict[str, Any] | None = None

    def next_batch(self) -> Any:
        while True:
            if self._batches is None:
                indices, rng = self._begin_pass(self._pass)
                self._batches = self._fetch(indices, rng)
            batch = next(self._batches, _END)
            if batch is not _END:
                self._records, self._consumed, self._last_index = self._requested.popleft()
                self._wait, self._saved_last_index, self._saved_read_ahead = self._stride - 1, None, None
                if self._checks_order:
                    self._check_order()
                return batch
            self._records, self._wait = self._end_of_pass
            self._next_pass()

    def state_dict(self) -> dict[str, Any]:
        state = {
            "kind": "indexed",
            "pass": self._pass,
            "records": self._records,
            "pass_start": self._pass_start,
            "lead": self._saved_read_ahead or self._read_ahead_state(),
            "last_index": self._saved_last_index or fingerprint(self._last_index),
        }
        return state | {"wait": self._wait} if self._stride > 1 else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pass = state["pass"]
        if state["kind"] != "indexed":
            self._warn_pass_restarts("The checkpoint was saved with an iterable dataset")
            return
        self._records, self._pass_start = state["records"], state["pass_start"]
        self._saved_last_index, self._saved_read_ahead = state["last_index"], state["lead"]
        self._wait = state.get("wait", self._wait) % self._stride

    def inherit(self, states: Sequence[dict[str, Any]], notes: list[str]) -> dict[str, Any]:
        state = states[-1]  # the last rank had the last batch
        if state["kind"] != "indexed":
            return state
        was_round_robin = len(states) == 1 or "wait" in state
        state = state | {"wait": self._wait}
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
        return state | {"records": total // shares, "last_index": _UNKNOWN_INDEX, "lead": None}

    def catch_up(self) -> Iterator[str]:
        if self._batches_to_skip:
            yield from self._skip_batches()
            return
        if self._records == 0 or self._positions_itself:
            return
        saved_start = self._pass_start
        self._set_epoch(self._pass)
        if self._sampler_fingerprint() != saved_start["fingerprint"]:
            # The sampler remembers earlier passes, as one that shuffles a list in place does.
            for earlier in range(self._pass):
                yield f"Drawing the sampler's earlier passes again: {earlier} of {self._pass}."
                indices, rng = self._begin_pass(earlier)
                with rng.in_use():
                    deque(indices, maxlen=0)
        for sampler, state in zip(self._stateful, saved_start["samplers"], strict=False):
            set_state(sampler, state)
        indices, rng = self._begin_pass(self._pass)
        with rng.in_use():
            indices = self._restore_read_ahead(self._skip_records(indices))
        self._batches = self._fetch(indices, rng)

    def owned(self) -> list[object]:
        return [*self._samplers, *(getattr(sampler, "generator", None) for sampler in self._samplers)]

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

    def _sampler_fingerprint(self) -> str:
        return fingerprint(self._samplers, ignoring=[self._loader.dataset, *self._stateful])

    def _begin_pass(self, pass_index: int) -> tuple[Iterator[Any], PrivateRng]:
        self._set_epoch(pass_index)
        self._pass_start = {
            "fingerprint": None if self._positions_itself else self._sampler_fingerprint(),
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
            self._check_last_index(next(order, None))
            return iter(BatchSampler(order, batcher.batch_size, batcher.drop_last))
        for batch in indices:
            records = batch if self._is_batched else [batch]
            if len(records) >= remaining:
                self._check_last_index(records[remaining - 1])
                return itertools.chain([records[remaining:]], indices) if len(records) > remaining else indices
            remaining -= len(records)
        warn_data_differs("sampler")
        return indices

    def _check_last_index(self, index: Any) -> None:
        if self._saved_last_index not in (_UNKNOWN_INDEX, fingerprint(index)):
            warn_data_differs("sampler")

    def _skip_batches(self) -> Iterator[str]:
        remaining = self._batches_to_skip * self._stride
        if self._read_ahead > 1 and self._length:  # torch's samplers forget each pass
            self._pass = (remaining - 1) // self._length
            remaining -= self._pass * self._length
        while True:
            indices, rng = self._begin_pass(self._pass)
            with rng.in_use():
                for batch in itertools.islice(indices, remaining):
                    size, self._last_index = self._measure(batch)
                    self._records, remaining = self._records + size, remaining - 1
            if not remaining:
                self._batches = self._fetch(indices, rng)
                return
            self._next_pass()
            yield f"Drawing the sampler's earlier passes: {remaining:,} batches to go."

    def _measure(self, batch: Any) -> tuple[int, Any]:
        return (len(batch), batch[-1]) if self._is_batched else (1, batch)

    def _next_pass(self) -> None:
        if self._records == 0:
            raise self._no_batch_error()
        self._pass, self._records, self._batches = self._pass + 1, 0, None

    def _read_ahead_state(self) -> dict[str, Any] | None:
        """Return the stateful samplers' state now. Workers keep them ahead of training, and the trial may edit them."""
        if not self._stateful:
            return None
        states = [get_state(sampler) for sampler in self._stateful]
        return {"batches": self._drawn - self._consumed, "is_drained": self._is_drained, "samplers": states}

    def _restore_read_ahead(self, indices: Iterator[Any]) -> Iterator[Any]:
        lead = self._saved_read_ahead
        if lead is None:
            return indices
        ahead = list(itertools.islice(indices, lead["batches"] + lead["is_drained"]))
        for sampler, state in zip(self._stateful, lead["samplers"], strict=False):
            set_state(sampler, copy.deepcopy(state))
        return itertools.chain(ahead, indices)

    def _fetch(self, indices: Iterator[Any], rng: PrivateRng) -> Iterator[Any]:
        self._loader.generator = worker_seeds(self._seed, self._pass, self._loader.persistent_workers)
        self._drawn = self._consumed = 0
        self._sampler.items = self._requests(indices, rng)
        return iter(self._loader)

    def _requests(self, indices: Iterator[Any], rng: PrivateRng) -> Iterator[Any]:
        records, wait = self._records, self._wait
        while True:
            with rng.in_use():
                drawn = list(itertools.islice(indices, self._read_ahead))
            for batch in drawn:
                size, last = self._measure(batch)
                self._drawn += 1
                if self._checks_order and self._pass == records == 0:
                    self._first_drawn = fingerprint(batch)
                if not wait:
                    self._requested.append((records + size, self._drawn, last))
                    yield self._seeded(batch, records)
                records, wait = records + size, (wait - 1) % self._stride
            if len(drawn) < self._read_ahead:
                self._is_drained, self._end_of_pass = True, (records, wait)
                return

    def _seeded(self, batch: Any, records: int) -> Any:
        if not self._loader.num_workers:
            return batch  # fetched here and now, from the generators that a checkpoint saves
        own_share = [self._ranks.rank] if self._shards_itself and self._ranks.rank else []
        return _SeededIndices(derive_seed(self._seed, "batch", self._pass, records, *own_share), batch)
