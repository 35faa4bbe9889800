"""Tells whether a loader shards itself, and gives each rank its share of one that does not."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DistributedSampler, IterableDataset

from harness.ranks import Ranks
from harness.training.data.fingerprint import fingerprint, is_same_on_all_ranks
from harness.training.data.indexed import sampler_chain
from harness.training.data.stream import is_plain_loader, length_of
from trial_api import DataLoader, samplers
from trial_api._runtime import Run, plain_loader_like


def shards_itself(loader: Iterable[Any], run: Run, ranks: Ranks) -> bool:
    """Return whether the loader shards itself, as a collective. An iterable may show it only by its first batch."""
    if ranks.size == 1:
        return False
    parts = [loader.dataset, *sampler_chain(loader)] if is_plain_loader(loader) else []
    says_so = (
        not run.shards_loaders
        or is_self_managed(loader, run)
        or any(isinstance(part, DistributedSampler) and part.num_replicas > 1 for part in parts)
        or any(isinstance(part, samplers.DistributedSampler) and part.num_workers > 1 for part in parts)
    )
    subsets = fingerprint([vars(part).get("indices") for part in parts if hasattr(part, "__dict__")])
    everywhere = ranks.allgather((says_so, length_of(loader), subsets))
    return says_so or len(set(everywhere)) > 1


def is_self_managed(loader: Iterable[Any], run: Run) -> bool:
    """Return whether the trial says, in Determined's way, that its loader skips and shards by itself."""
    return not run.reproducibility_checks and not isinstance(loader, DataLoader)


def share_of(loader: Iterable[Any], ranks: Ranks) -> Iterable[Any]:
    """Return this rank's batches, as a collective. Batch i goes to rank i modulo the ranks, with no padding."""
    if not is_plain_loader(loader) or isinstance(loader.dataset, IterableDataset):
        return _share_of_iterable(iter(loader), ranks)
    if loader.batch_sampler is None:
        sampler = samplers.DistributedSampler(loader.sampler, ranks.size, ranks.rank)
        return plain_loader_like(loader, batch_size=None, sampler=sampler)
    batch_sampler = samplers.DistributedBatchSampler(loader.batch_sampler, ranks.size, ranks.rank)
    return plain_loader_like(loader, batch_sampler=batch_sampler)


def _share_of_iterable(batches: Iterator[Any], ranks: Ranks) -> Iterator[Any]:
    first = list(itertools.islice(batches, 1))
    batches = itertools.chain(first, batches)
    return itertools.islice(batches, ranks.rank, None, ranks.size) if is_same_on_all_ranks(first, ranks) else batches
