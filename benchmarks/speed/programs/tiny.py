"""The tiny model as a trial class."""

import os
import signal
import time
from typing import Any

import psutil
import torch
from torch import nn

from programs import bare
from programs.notes import note
from trial_api import DataLoader, PyTorchCallback, PyTorchTrial, PyTorchTrialContext


class Tiny(PyTorchTrial):
    def __init__(self, context: PyTorchTrialContext) -> None:
        self.context = context
        model, optimizer = bare.tiny_model()
        self.model, self.optimizer = context.wrap_model(model), context.wrap_optimizer(optimizer)

    def build_training_data_loader(self) -> Any:
        return bare.tiny_loader()

    def build_validation_data_loader(self) -> DataLoader[Any]:
        return DataLoader(torch.zeros(2))

    def train_batch(self, batch: Any, epoch_idx: int, batch_idx: int) -> Any:
        loss = nn.functional.cross_entropy(self.model(batch[0]), batch[1])
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss}

    def evaluate_batch(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        return {"loss": 0.0}


def taking_turns(turns: bare.Turns) -> dict[str, PyTorchCallback]:
    """Return a callback that has the bare loop run an epoch after each of the trial's."""

    class Timer(PyTorchCallback):
        def on_training_epoch_end(self, epoch_idx: int) -> None:
            turns.take()

        def on_trial_shutdown(self) -> None:
            note("turns", turns.times)

    return {"timer": Timer()}


class Alternating(Tiny):
    def build_callbacks(self) -> dict[str, PyTorchCallback]:
        return taking_turns(bare.Turns())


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


class Kills:
    """Notes the time of a process's first batch, and kills the process once it has trained for an epoch and a half."""

    batches = 0  # It belongs to the process, so no checkpoint restores it.

    @classmethod
    def before_a_batch(cls) -> None:
        if not cls.batches:
            note("first batch", time.time())
        cls.batches += 1
        if cls.batches > 1.5 * bare.EPOCH:
            note("killed", time.time())
            os.kill(os.getpid(), signal.SIGKILL)


class Killed(Tiny):
    def train_batch(self, batch: Any, epoch_idx: int, batch_idx: int) -> Any:
        Kills.before_a_batch()
        return super().train_batch(batch, epoch_idx, batch_idx)
