"""About 1 GB of weights and Adam state. Each rank notes its peak memory in each phase of its life."""

import json
import re
from pathlib import Path

import torch
from torch import nn

from trial_api import DataLoader, PyTorchCallback, PyTorchTrial, PyTorchTrialContext

WIDTH, LAYERS = 2048, 20


def counter(file: str, name: str) -> int:
    found = re.search(rf"{name}:\s+(\d+)", Path("/proc/self", file).read_text())
    assert found is not None
    return int(found[1])


class Meter(PyTorchCallback):
    """Memory is counted from what the process held before the trial was built, which is mostly torch."""

    def __init__(self, context: PyTorchTrialContext) -> None:
        self.notes = Path(context.get_data_config()["notes"])
        torch.optim.Adam([nn.Parameter(torch.zeros(1))])  # the first one imports much
        self.floor = counter("status", "VmRSS")
        self.resumes = context.get_initial_batch() > 0

    def note(self, phase: str) -> None:
        peak = (counter("status", "VmHWM") - self.floor) * 1024
        row = {"phase": phase, "peak": peak, "read": counter("io", "rchar")}
        with self.notes.open("a") as notes:
            notes.write(json.dumps(row) + "\n")

    def after_training(self) -> None:
        self.note("resumed" if self.resumes else "trained")
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts afresh

    def on_training_start(self) -> None:
        if self.resumes:
            self.note("restored")

    def on_trial_shutdown(self) -> None:
        if not self.resumes:
            self.note("saved")


class Large(PyTorchTrial):
    def __init__(self, context: PyTorchTrialContext) -> None:
        self.context = context
        self.meter = Meter(context)
        self.model = context.wrap_model(nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))))
        self.optimizer = context.wrap_optimizer(torch.optim.Adam(self.model.parameters(), 1e-5))

    def build_training_data_loader(self) -> DataLoader[torch.Tensor]:
        return DataLoader(torch.randn(96, WIDTH), self.context.get_per_slot_batch_size())

    build_validation_data_loader = build_training_data_loader

    def build_callbacks(self) -> dict[str, PyTorchCallback]:
        return {"meter": self.meter}

    def train_batch(self, batch: torch.Tensor, epoch_idx: int, batch_idx: int) -> torch.Tensor:
        loss = self.evaluate_batch(batch, batch_idx)["loss"]
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        if batch_idx == self.context.get_initial_batch() + 3:
            self.meter.after_training()
            self.context.set_stop_requested(True)
        return loss

    def evaluate_batch(self, batch: torch.Tensor, batch_idx: int) -> dict[str, torch.Tensor]:
        return {"loss": self.model(batch).square().mean()}
