"""A small trial in which every batch draws random numbers. It is slowed down for as long as faults are coming."""

import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trial_api import DataLoader, LRScheduler, PyTorchTrial, PyTorchTrialContext


def records(count: int) -> torch.utils.data.TensorDataset:
    inputs = torch.randn(count, 8, generator=torch.Generator().manual_seed(count))
    return torch.utils.data.TensorDataset(inputs, inputs.sin().sum(1, keepdim=True))


class Soaked(PyTorchTrial):
    def __init__(self, context: PyTorchTrialContext) -> None:
        self.context = context
        self.model = context.wrap_model(nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 1)))
        self.optimizer = context.wrap_optimizer(torch.optim.Adam(self.model.parameters(), context.get_hparam("lr")))
        schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9999)
        context.wrap_lr_scheduler(schedule, LRScheduler.StepMode.STEP_EVERY_BATCH)

    def build_training_data_loader(self) -> DataLoader[Any]:
        return DataLoader(records(500), self.context.get_per_slot_batch_size(), shuffle=True)

    def build_validation_data_loader(self) -> DataLoader[Any]:
        return DataLoader(records(50), 16)

    def train_batch(self, batch: Any, epoch_idx: int, batch_idx: int) -> dict[str, Any]:
        metrics = self.evaluate_batch(batch)
        self.context.backward(metrics["loss"])
        self.context.step_optimizer(self.optimizer)
        pace = self.context.get_data_config()
        if Path(pace["slow_while"]).exists():
            time.sleep(pace["seconds"])
        return metrics

    def evaluate_batch(self, batch: Any, batch_idx: int = 0) -> dict[str, Any]:
        return {"loss": nn.functional.mse_loss(self.model(batch[0]), batch[1])}
