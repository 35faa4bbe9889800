"""Samplers that compose. Each has a twin that treats whole batches the same way.

The runtime repeats, shuffles and resumes a loader by itself, so only loaders that position themselves need these.
"""

import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any, Generic, TypeVar, cast

import numpy as np
from torch.utils.data import Sampler

__all__ = [
    "DistributedBatchSampler",
    "DistributedSampler",
    "RepeatBatchSampler",
    "RepeatSampler",
    "ReproducibleShuffleBatchSampler",
    "ReproducibleShuffleSampler",
    "SkipBatchSampler",
    "SkipSampler",
]

_Item = TypeVar("_Item")


class _Adapter(Sampler[_Item], Generic[_Item]):
    def __init__(self, sampler: Iterable[_Item]) -> None:
        self.sampler = sampler

    def __len__(self) -> int:
        return len(cast(Sized, self.sampler))


class RepeatSampler(_Adapter[_Item]):
    """Passes over `sampler` for ever. Its length stays that of one pass."""

    def __iter__(self) -> Iterator[_Item]:
        while True:
            one_pass = iter(self.sampler)
            try:
                yield next(one_pass)
            except StopIteration:
                return  # repeating an empty pass would never yield
            yield from one_pass


class DistributedSampler(_Adapter[_Item]):
    """Yields every `num_workers`-th item, starting with item `rank`. Nothing is padded."""

    def __init__(self, sampler: Iterable[_Item], num_workers: int, rank: int) -> None:
        if not 0 <= rank < num_workers:
            raise ValueError(f"rank must be from 0 to {num_workers - 1}, got {rank}.")
        super().__init__(sampler)
        self.num_workers = num_workers
        self.rank = rank

    def __iter__(self) -> Iterator[_Item]:
        return itertools.islice(self.sampler, self.rank, None, self.num_workers)

    def __len__(self) -> int:
        return len(range(self.rank, super().__len__(), self.num_workers))


class SkipSampler(_Adapter[_Item]):
    """Yields all but the first `skip` items. Its length stays that of `sampler`, so epochs keep theirs."""

    def __init__(self, sampler: Iterable[_Item], skip: int) -> None:
        super().__init__(sampler)
        self.skip = skip

    def __iter__(self) -> Iterator[_Item]:
        return itertools.islice(self.sampler, self.skip, None)


class ReproducibleShuffleSampler(_Adapter[_Item]):
    """Yields a new order on each pass, from one generator seeded with `seed`."""

    def __init__(self, sampler: Iterable[_Item], seed: int) -> None:
        super().__init__(sampler)
        self._generator = np.random.RandomState(seed)

    def __iter__(self) -> Iterator[_Item]:
        items: list[Any] = list(self.sampler)
        self._generator.shuffle(items)
        return iter(items)


class RepeatBatchSampler(RepeatSampler[list[int]]):
    def __init__(self, batch_sampler: Iterable[list[int]]) -> None:
        super().__init__(batch_sampler)


class DistributedBatchSampler(DistributedSampler[list[int]]):
    def __init__(self, batch_sampler: Iterable[list[int]], num_workers: int, rank: int) -> None:
        super().__init__(batch_sampler, num_workers, rank)


class SkipBatchSampler(SkipSampler[list[int]]):
    def __init__(self, batch_sampler: Iterable[list[int]], skip: int) -> None:
        super().__init__(batch_sampler, skip)


class ReproducibleShuffleBatchSampler(ReproducibleShuffleSampler[list[int]]):
    def __init__(self, batch_sampler: Iterable[list[int]], seed: int) -> None:
        super().__init__(batch_sampler, seed)
