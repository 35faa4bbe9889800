"""Trials with much state, which time their own saves and restores."""

import functools
import os
import shutil
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn

from programs import floors
from programs.floors import RANK, RANKS, timed_together, wait_for_all_ranks
from programs.notes import note, timed
from programs.tiny import Tiny
from trial_api import DataLoader, PyTorchCallback, PyTorchTrialContext

IMPORTED_AT = time.perf_counter()
ATTEMPT = Path(os.environ.get("HARNESS_ATTEMPT", "."))


def saves_so_far() -> int:
    return (ATTEMPT / "events.jsonl").read_text().count('"checkpoint"')


@functools.cache
def _small_model() -> tuple[nn.Module, torch.Tensor]:
    return nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256)), torch.rand(256, 256)


def seconds_per_step(until: Callable[[], bool]) -> float:
    """Train a model whose step takes about a millisecond."""
    (model, inputs), began, steps = _small_model(), time.perf_counter(), 0
    while not (steps and until()):
        for _ in range(4):
            model(inputs).sum().backward()
        steps += 4
    return (time.perf_counter() - began) / steps


def work(seconds: float) -> float:
    deadline = time.perf_counter() + seconds
    return seconds_per_step(until=lambda: time.perf_counter() > deadline)


def _local(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return local


class _Weights(nn.Module):
    def __init__(self, count: int, elements: int) -> None:
        super().__init__()
        for index in range(count):
            self.register_parameter(str(index), nn.Parameter(torch.rand(elements)))

    def forward(self) -> None:
        """Do nothing. FSDP shards only a module that can be called."""


class Large(Tiny):
    """Its state is `tensors` tensors of `elements` floats: weights and Adam's moments, or mostly frozen weights."""

    def __init__(self, context: PyTorchTrialContext) -> None:
        self.began_at, self.context, self.settings = time.perf_counter(), context, context.get_data_config()
        count, is_frozen = self.settings["tensors"], self.settings.get("frozen")
        self.model = context.wrap_model(_Weights(count if is_frozen else count // 3, self.settings["elements"]))
        self.trained = list(self.model.parameters())[: count // 100 if is_frozen else None]
        self.optimizer = context.wrap_optimizer((torch.optim.SGD if is_frozen else torch.optim.Adam)(self.trained))

    def build_validation_data_loader(self) -> DataLoader[Any]:
        self.memory = floors.PeakMemory()
        self.built_at = wait_for_all_ranks()
        return super().build_validation_data_loader()

    def state(self) -> dict[str, torch.Tensor]:
        moments = [each for slots in self.optimizer.state.values() for each in slots.values() if each.ndim]
        return {str(index): tensor.detach() for index, tensor in enumerate([*self.model.parameters(), *moments])}

    def step(self) -> None:
        for parameter in self.trained:
            parameter.grad = parameter.detach().clone() if RANKS > 1 else parameter.detach()
        self.context.step_optimizer(self.optimizer)


class _Comparison:
    """Measures the floors and the peers between two of the trial's saves."""

    def __init__(self, state: dict[str, torch.Tensor]) -> None:
        from programs import savers

        self._copy, self._savers = floors.Copy(self._share_of(state)), savers.AsyncSavers()

    @staticmethod
    def _share_of(state: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        tensors = list(state.values())
        return list(map(_local, tensors)) if hasattr(tensors[0], "to_local") else tensors[RANK::RANKS]

    def run(self, state: dict[str, torch.Tensor]) -> None:
        (folder := ATTEMPT / "peers").mkdir(exist_ok=True)
        note("copy", timed_together(self._copy.renew, self._share_of(state)))
        if RANKS == 1:
            note("idle", work(1))
            with ThreadPoolExecutor(1) as thread:  # with training beside it, as ours has
                writing = thread.submit(self._copy.write, folder / "cached", is_direct=False)
                note("beside a raw write", seconds_per_step(until=writing.done))
            note("a raw write through it", writing.result())
            note("raw write", self._copy.write(folder / "direct", is_direct=True))
            note("torch.save", timed(torch.save, state, folder / "torch"))
            os.sync()
        for name, seconds in self._savers.stalls(state, folder):
            note(name, seconds)
        wait_for_all_ranks()
        shutil.rmtree(folder, ignore_errors=True)
        os.sync()

    def close(self) -> None:
        self._savers.close()


_comparisons: list[_Comparison] = []  # It is no attribute of the trial's, or the checkpoints would hold its buffers.


class Saving(Large):
    """Each of its batches is a step, and then `work` seconds of other training."""

    saves = 0

    def build_callbacks(self) -> dict[str, PyTorchCallback]:
        class Closing(PyTorchCallback):
            def on_trial_shutdown(self) -> None:
                while _comparisons:
                    _comparisons.pop().close()

        return {"closing": Closing()}

    def train_batch(self, batch: Any, epoch_idx: int, batch_idx: int) -> Any:
        if batch_idx and batch_idx % self.settings["period"] == 0:
            self._after_a_save(wait_for_all_ranks())
        self.step()
        work(self.settings.get("work", 0))
        self.stopped_at = wait_for_all_ranks()
        return {"loss": 0.0}

    def _after_a_save(self, now: float) -> None:
        self.saves += 1
        note("stopped", now - self.stopped_at)
        note("busy", seconds_per_step(until=lambda: saves_so_far() >= self.saves))
        note("durable", time.perf_counter() - self.stopped_at)
        note("written", psutil.Process().io_counters().write_chars)
        note("saving memory", self.memory.growth() / sum(each.nbytes for each in self.state().values()))
        if self.settings.get("compares"):
            time.sleep(1)  # for retention's deleting
            _comparisons[:] = _comparisons or [_Comparison(self.state())]
            _comparisons[0].run(self.state())


class Resuming(Large):
    """It asks for a pause in every batch."""

    has_trained = False  # It belongs to the process, so no checkpoint restores it.

    def train_batch(self, batch: Any, epoch_idx: int, batch_idx: int) -> Any:
        if batch_idx and not Resuming.has_trained:  # Several ranks train one more batch before they pause.
            self._after_a_resume(wait_for_all_ranks())
        Resuming.has_trained = True
        self.step()
        os.kill(os.getpid(), signal.SIGTERM)
        return {"loss": 0.0}

    def _after_a_resume(self, now: float) -> None:
        note("restore", self.began_at - IMPORTED_AT + now - self.built_at)
        note("restoring memory", self.memory.peak_over_now())
        if self.settings.get("compares"):
            from programs import savers

            (folder := ATTEMPT.parent / "peers").mkdir(exist_ok=True)
            tensors, raw = list(map(_local, self.state().values())), folder / f"raw-{RANK}"
            if not raw.exists():
                floors.write_tensors(tensors, raw)
                os.sync()
            note("read", timed_together(floors.read_and_hash, tensors, raw))
            for name, seconds in savers.restores(self.state(), folder):
                note(name, seconds)


_timeline: list[tuple[float, int]] = []


class LeftAlone(Large):
    """It trains until it has taken `saves` safety checkpoints. Each batch notes its time and the saves so far."""

    def train_batch(self, batch: Any, epoch_idx: int, batch_idx: int) -> Any:
        _timeline.append((time.perf_counter(), saves := saves_so_far()))
        if batch_idx and saves >= self.settings["saves"] and not self.context.get_stop_requested():
            note("timeline", _timeline)
            self.context.set_stop_requested(True)
        if len(_timeline) == 1 or saves > _timeline[-2][1]:  # Otherwise later saves would link the unchanged tensors.
            self.step()
        for _ in range(2):
            seconds_per_step(until=lambda: True)
        return {"loss": 0.0}
