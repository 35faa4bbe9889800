from collections.abc import Iterable
from typing import Any, TypeVar

import torch.utils.data

from trial_api import samplers
from trial_api._errors import TrialError

_Record = TypeVar("_Record")


class DataLoader(torch.utils.data.DataLoader[_Record]):
    """torch's `DataLoader`, with the same arguments, plus Determined's `get_data_loader`."""

    def __init__(self, dataset: Any, *args: Any, **kwargs: Any) -> None:
        # Old trials pass `prefetch_factor` even without workers, which torch now refuses. args[4] is `num_workers`.
        if not kwargs.get("num_workers", args[4] if len(args) > 4 else 0):
            kwargs.pop("prefetch_factor", None)
        super().__init__(dataset, *args, **kwargs)

    def get_data_loader(
        self, repeat: bool = False, skip: int = 0, num_replicas: int = 1, rank: int = 0
    ) -> torch.utils.data.DataLoader[_Record]:
        """Return a loader that repeats these batches, shards them among the ranks, and then skips the first `skip`."""
        if not repeat and not skip and num_replicas == 1:
            return self
        if isinstance(self.dataset, torch.utils.data.IterableDataset) or self.batch_sampler is None:
            raise TrialError(
                "get_data_loader can repeat, shard and skip only batches of indices. "
                "Return this loader as it is, and the runtime resumes it."
            )
        return plain_loader_like(
            self, batch_sampler=adapt_batch_sampler(self.batch_sampler, repeat, skip, num_replicas, rank)
        )


def adapt_batch_sampler(
    batch_sampler: Iterable[list[int]], repeat: bool = False, skip: int = 0, num_replicas: int = 1, rank: int = 0
) -> Iterable[list[int]]:
    batches = samplers.RepeatBatchSampler(batch_sampler) if repeat else batch_sampler
    return samplers.SkipBatchSampler(samplers.DistributedBatchSampler(batches, num_replicas, rank), skip)


def plain_loader_like(loader: torch.utils.data.DataLoader[Any], **changes: Any) -> torch.utils.data.DataLoader[Any]:
    """Return a plain torch loader that fetches as `loader` does. `changes` gives its sampling arguments."""
    kept = (
        "dataset",
        "num_workers",
        "collate_fn",
        "pin_memory",
        "timeout",
        "worker_init_fn",
        "multiprocessing_context",
        "generator",
        "prefetch_factor",
        "persistent_workers",
    )
    return torch.utils.data.DataLoader(**({name: getattr(loader, name) for name in kept} | changes))
