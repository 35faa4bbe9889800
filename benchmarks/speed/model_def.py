"""The trials that are measured. They read the clock in their own hooks, so the controller is as users have it."""

import json
import os
import signal
import time
from pathlib import Path
from typing import Any

import psutil
import references
import torch
from torch import nn

from trial_api import DataLoader, PyTorchCallback, PyTorchTrial, PyTorchTrialContext

IMPORTED_AT = time.perf_counter()
ATTEMPT = Path(os.environ.get("HARNESS_ATTEMPT", "."))


def note(name: str, value: Any) -> None:
    with Path("notes.jsonl").open("a") as file:
        file.write(json.dumps([name, value]) + "\n")


def saves_so_far() -> int:
    return (ATTEMPT / "events.jsonl").read_text().count('"checkpoint"')


class Tiny(PyTorchTrial):
    def __init__(self, context: PyTorchTrialContext) -> None:
        self.context = context
        model, optimizer = references.tiny_model()
        self.model, self.optimizer = context.wrap_model(model), context.wrap_optimizer(optimizer)

    def build_training_data_loader(self) -> Any:
        return references.tiny_loader()

    def build_validation_data_loader(self) -> DataLoader[Any]:
        return DataLoader(torch.zeros(1))

    def train_batch(self, batch: Any, epoch_idx: int, batch_idx: int) -> Any:
        loss = nn.functional.cross_entropy(self.model(batch[0]), batch[1])
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss}

    def evaluate_batch(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        return {"loss": 0.0}


class Alternating(Tiny):
    """At the end of each epoch, the bare loop runs one too."""

    def build_callbacks(self) -> dict[str, PyTorchCallback]:
        turns = references.Turns()

        class Timer(PyTorchCallback):
            def on_training_epoch_end(self, epoch_idx: int) -> None:
                turns.take()

            def on_trial_shutdown(self) -> None:
                note("turns", turns.times)

        return {"timer": Timer()}


class Marked(Tiny):
    def train_batch(self, batch: Any, epoch_idx: int, batch_idx: int) -> Any:
        if batch_idx == 0:
            note("first batch", time.time())
        if batch_idx % 10_000 == 9_999:
            note("memory", psutil.Process().memory_info().rss)
        return super().train_batch(batch, epoch_idx, batch_idx)

    def build_callbacks(self) -> dict[str, PyTorchCallback]:
        class Mark(PyTorchCallback):
            def on_trial_shutdown(self) -> None:
                note("shutdown", time.time())

        return {"mark": Mark()}


class Large(Tiny):
    """Its state is `tensors` tensors of `elements` floats: weights and Adam's moments, or mostly frozen weights.

    Its batches do a fixed amount of other work, and it saves after every `period` of them.
    """

    def __init__(self, context: PyTorchTrialContext) -> None:
        self.began_at, self.context, self.settings = time.perf_counter(), context, context.get_data_config()
        count, is_frozen = self.settings["tensors"], self.settings.get("frozen")
        weights = nn.ParameterList(
            torch.rand(self.settings["elements"]) for _ in range(count if is_frozen else count // 3)
        )
        self.weights = context.wrap_model(weights)
        self.trained = list(weights)[: count // 100] if is_frozen else list(weights)
        self.optimizer = context.wrap_optimizer((torch.optim.SGD if is_frozen else torch.optim.Adam)(self.trained))
        self.period = context.get_experiment_config()["min_checkpoint_period"]["batches"]
        self.saves, self.stopped_at = 0, 0.0

    def build_validation_data_loader(self) -> DataLoader[Any]:
        self.memory = references.PeakMemory()
        self.built_at = time.perf_counter()
        return super().build_validation_data_loader()

    def state(self) -> dict[str, torch.Tensor]:
        moments = [each for slots in self.optimizer.state.values() for each in slots.values() if each.ndim]
        return {str(index): tensor.detach() for index, tensor in enumerate([*self.weights, *moments])}

    def step(self) -> None:
        for parameter in self.trained:
            parameter.grad = parameter.detach()
        self.context.step_optimizer(self.optimizer)

    def train_batch(self, batch: Any, epoch_idx: int, batch_idx: int) -> Any:
        now = time.perf_counter()
        if batch_idx and batch_idx == self.context._run.initial_batch:
            self.after_a_resume(now)
        elif batch_idx and batch_idx % self.period == 0:
            self.after_a_save(now)
        if batch_idx % self.period == 0:
            self.step()
        if batch_idx in self.settings.get("pause_at", ()):
            os.kill(os.getpid(), signal.SIGTERM)
        references.work(self.settings.get("work", 0))
        self.stopped_at = time.perf_counter()
        return {"loss": 0.0}

    def after_a_save(self, now: float) -> None:
        self.saves += 1
        note("stopped", now - self.stopped_at)
        busy = references.rate_of_work(until=lambda: saves_so_far() >= self.saves)
        note("durable", time.perf_counter() - self.stopped_at)
        note("written", psutil.Process().io_counters().write_chars)
        if self.settings.get("compares"):
            if self.saves == 1:
                note("saving memory", self.memory.growth() / sum(each.nbytes for each in self.state().values()))
            time.sleep(1)  # for retention's deleting
            note("busy", busy)
            for name, seconds in references.saving(self.state(), ATTEMPT / "peers"):
                note(name, seconds)

    def after_a_resume(self, now: float) -> None:
        note("restore", self.began_at - IMPORTED_AT + now - self.built_at)
        if self.settings.get("compares"):
            note("restoring memory", self.memory.peak_over_now())
            for name, seconds in references.restoring(self.state(), ATTEMPT.parent / "peers"):
                note(name, seconds)
