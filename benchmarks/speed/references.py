"""The floors and the peers. `python references.py EPOCHS` is a bare process that trains the tiny model."""

import functools
import json
import os
import shutil
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

State = dict[str, torch.Tensor]
EPOCH, TURNS = 500, 40


def timed(function: Callable[..., object], *arguments: Any, **options: Any) -> float:
    began = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - began


def tiny_model() -> tuple[nn.Module, torch.optim.Optimizer]:
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def tiny_loader(kind: Any = DataLoader) -> Any:
    return kind(TensorDataset(torch.randn(8 * EPOCH, 16), torch.randint(4, (8 * EPOCH,))), batch_size=8)


class BareLoop:
    def __init__(self) -> None:
        (self.model, self.optimizer), self.loader = tiny_model(), tiny_loader()

    def epoch(self) -> list[float]:
        losses = []
        for inputs, labels in self.loader:
            loss = nn.functional.cross_entropy(self.model(inputs), labels)
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            losses.append(loss.item())
        return losses


class Turns:
    """A trainer calls `take` after each epoch. Each turn is its time since the last, and then a bare epoch's."""

    def __init__(self) -> None:
        self.times: list[tuple[float, float]] = []
        self._bare = BareLoop()
        self._since = time.perf_counter()

    def take(self) -> None:
        self.times.append((time.perf_counter() - self._since, timed(self._bare.epoch)))
        self._since = time.perf_counter()


@functools.cache
def _matrix() -> torch.Tensor:
    return torch.rand(256, 256)


def work(seconds: float) -> None:
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        _matrix() @ _matrix()


def rate_of_work(until: Callable[[], bool]) -> float:
    """Steps a second of a model whose step takes some milliseconds."""
    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256))
    began, steps = time.perf_counter(), 0
    while not (steps and until()):
        for _ in range(4):
            model(_matrix()).sum().backward()
        steps += 4
    return steps / (time.perf_counter() - began)


class PeakMemory:
    def __init__(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        self._at_first = self._bytes("VmRSS")

    def growth(self) -> int:
        return self._bytes("VmHWM") - self._at_first

    def peak_over_now(self) -> int:
        return self._bytes("VmHWM") - self._bytes("VmRSS")

    @staticmethod
    def _bytes(field: str) -> int:
        return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.view(torch.uint8).numpy().data


def _write_raw(state: State, path: Path) -> None:
    with path.open("wb", buffering=0) as file:
        for tensor in state.values():
            file.write(_bytes_of(tensor))
        os.fsync(file.fileno())


def _read_raw(state: State, path: Path) -> None:
    import xxhash

    with path.open("rb", buffering=0) as file:
        for tensor in state.values():
            file.readinto(_bytes_of(tensor))
            xxhash.xxh3_64_intdigest(_bytes_of(tensor))


def _fsync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


_buffers: list[torch.Tensor] = []


def saving(state: State, folder: Path) -> Iterator[tuple[str, float]]:
    import torch.distributed.checkpoint as checkpoint

    dcp: Any = checkpoint
    warnings.simplefilter("ignore")
    folder.mkdir()
    _buffers[:] = _buffers or [tensor.clone() for tensor in state.values()]
    yield "copy", timed(lambda: [each.copy_(tensor) for each, tensor in zip(_buffers, state.values(), strict=True)])
    deadline = time.perf_counter() + 2
    yield "idle", rate_of_work(until=lambda: time.perf_counter() > deadline)
    with ThreadPoolExecutor(1) as thread:  # with training beside it, as ours has
        writing = thread.submit(timed, _write_raw, state, folder / "raw")
        yield "beside a raw write", rate_of_work(until=writing.done)
    yield "raw write", writing.result()
    yield "torch.save", (saved := timed(torch.save, state, folder / "torch"))
    yield "torch.save with fsync", saved + timed(_fsync, folder / "torch")
    began = time.perf_counter()
    future = dcp.async_save(state, checkpoint_id=folder / "dcp")
    yield "DCP async_save", time.perf_counter() - began
    future.result()
    yield "DCP", time.perf_counter() - began
    shutil.rmtree(folder)
    os.sync()


def restoring(state: State, folder: Path) -> Iterator[tuple[str, float]]:
    import torch.distributed.checkpoint as checkpoint

    dcp: Any = checkpoint
    warnings.simplefilter("ignore")
    if not folder.exists():
        dcp.save(state, checkpoint_id=folder / "dcp")
        torch.save(state, folder / "torch")
        _write_raw(state, folder / "raw")
        os.sync()

    def load(mmap: bool) -> None:
        for name, tensor in torch.load(folder / "torch", mmap=mmap).items():
            state[name].copy_(tensor)

    yield "read", timed(_read_raw, state, folder / "raw")
    yield "torch.load", timed(load, False)
    yield "torch.load(mmap=True), unverified,", timed(load, True)
    yield "DCP", timed(dcp.load, state, checkpoint_id=folder / "dcp")


def bare(epochs: str) -> float:
    """Returns the time of its first batch."""
    loop, began = BareLoop(), time.time()
    for _ in range(int(epochs)):
        loop.epoch()
    return began


if __name__ == "__main__":
    print(json.dumps(bare(*sys.argv[1:])))
