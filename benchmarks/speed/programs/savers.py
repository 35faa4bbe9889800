"""Other ways of saving and loading a state, each at its best settings and on all the cores that a rank has."""

import importlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from programs.floors import RANKS, on_all_cores, timed_together

State = dict[str, torch.Tensor]
dcp: Any = importlib.import_module("torch.distributed.checkpoint")
warnings.simplefilter("ignore")


class AsyncSavers:
    """Keeps the savers' buffers and processes from one save to the next."""

    def __init__(self) -> None:
        on_the_cpu = {"use_pinned_memory": False, "use_non_blocking_copy": False, "use_async_staging": False}
        staging: Any = importlib.import_module("torch.distributed.checkpoint.staging")
        self._stager = staging.DefaultStager(staging.StagingOptions(use_shared_memory=False, **on_the_cpu))
        self._group = dist.new_group(backend="gloo") if RANKS > 1 else None
        library: Any = importlib.import_module("torch_checkpointing")
        files: Any = importlib.import_module("torch_checkpointing.storage.filesystem")
        # Its direct writes fail on some disks, and how it writes makes no difference to the stall.
        settings = library.CheckpointManager.Config(
            storage_config=files.LocalFileSystemStorageConfig(use_direct_io=False)
        )
        settings.save.staging_config = type(settings.save.staging_config)(**on_the_cpu)
        self._manager = settings.build()

    def stalls(self, state: State, folder: Path) -> Iterator[tuple[str, float]]:
        """Yield the seconds until the state may change again, and then until DCP's save is durable."""
        futures = []

        def with_dcp() -> None:
            options = {"async_stager": self._stager, "process_group": self._group}
            futures.append(dcp.async_save(state, checkpoint_id=folder / "dcp", **options))

        def with_the_library() -> None:
            futures.append(self._manager.save(str(folder / "library"), {"state": state}))

        with on_all_cores():
            yield "DCP async_save", (stopped := timed_together(with_dcp))
            yield "DCP", stopped + timed_together(futures.pop().result)
            yield "torch_checkpointing", timed_together(with_the_library)
            futures.pop().result()

    def close(self) -> None:
        self._manager.close()


def restores(state: State, folder: Path) -> Iterator[tuple[str, float]]:
    def load(mmap: bool) -> None:
        for name, tensor in torch.load(folder / "torch", mmap=mmap).items():
            state[name].copy_(tensor)

    if not (folder / "dcp" / ".metadata").exists():
        timed_together(dcp.save, state, checkpoint_id=folder / "dcp")
        if RANKS == 1:
            torch.save(state, folder / "torch")
        os.sync()
    with on_all_cores():
        yield "DCP", timed_together(dcp.load, state, checkpoint_id=folder / "dcp")
        if RANKS == 1:
            yield "torch.load", timed_together(load, False)
            yield "torch.load(mmap=True), unverified,", timed_together(load, True)
