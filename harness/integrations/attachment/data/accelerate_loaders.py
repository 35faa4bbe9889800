"""Opens the loaders that Accelerate prepares. They read one batch ahead, which a checkpoint could not hold."""

from collections.abc import Iterator
from typing import Any

from harness.training.data.loaders import roots_of
from harness.training.data.stream import has_indices


class BatchPlacer:
    """Does what a loader's wrapper would have done around its batches. An ordinary loader has none."""

    def begin_pass(self, index: int) -> None:
        pass

    def place(self, batch: Any, is_last: bool) -> Any:
        return batch

    def end_pass(self) -> None:
        pass


class _ShardPlacer(BatchPlacer):
    """Moves batches to the device, and tells Accelerate of a pass's last one, with which it ends an accumulation."""

    def __init__(self, shard: Any) -> None:
        from accelerate.utils import send_to_device, synchronize_rng_states

        self._shard = shard
        self._send = send_to_device
        self._is_active = False
        if shard.rng_types:  # The ranks share one order.
            synchronize_rng_states(shard.rng_types, shard.synchronized_generator)

    def begin_pass(self, index: int) -> None:
        self.end_pass()
        self._shard.set_epoch(index)

    def place(self, batch: Any, is_last: bool) -> Any:
        shard = self._shard
        if not self._is_active:
            self._is_active = True
            shard.begin()
        shard.end_of_dataloader = is_last
        return batch if shard.device is None else self._send(batch, shard.device, non_blocking=shard._non_blocking)

    def end_pass(self) -> None:
        if self._is_active:
            self._is_active = False
            self._shard.end()


class _Replayed:
    """A loader whose end is known only by reading ahead. A resume reads its pass again, as Accelerate's own does."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        yield from self._loader


def unwrap_loader(loader: Any) -> tuple[Any, dict[str, object], BatchPlacer]:
    """Return what a stream is to read, the objects behind that, and what is to be done with its batches."""
    if type(loader).__module__ != "accelerate.data_loader":
        return loader, roots_of(loader), BatchPlacer()
    is_a_whole_shard = type(loader).__name__ == "DataLoaderShard" and not loader.skip_batches
    if is_a_whole_shard and has_indices(loader.base_dataloader):
        return loader.base_dataloader, roots_of(loader.base_dataloader), _ShardPlacer(loader)
    return _Replayed(loader), roots_of(loader.base_dataloader), BatchPlacer()
