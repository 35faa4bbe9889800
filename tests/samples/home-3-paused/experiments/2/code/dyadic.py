"""A trial whose every sum is exact in floating point, so that its bits are the same on any machine."""

import os
import signal
from pathlib import Path

import torch

from trial_api import DataLoader, PyTorchTrial


class Dyadic(PyTorchTrial):
    def __init__(self, context):
        self.context = context
        self.model = context.wrap_model(torch.nn.Linear(4, 1, bias=False))
        torch.nn.init.zeros_(self.model.weight)
        self.optimizer = context.wrap_optimizer(torch.optim.SGD(self.model.parameters(), 2**-4, momentum=0.5))

    def build_training_data_loader(self):
        return DataLoader(torch.arange(40.0).view(10, 4) % 7 - 3, batch_size=2, shuffle=True)

    def build_validation_data_loader(self):
        return DataLoader(torch.eye(4), batch_size=4)

    def train_batch(self, batch, epoch_idx, batch_idx):
        if batch_idx == int(os.environ.get("PAUSE_AT", -1)):
            Path(os.environ["PAUSING"]).touch()
            while not any(Path(os.environ["HARNESS_ATTEMPT"]).glob("stop")):
                signal.sigtimedwait([], 0.01)
        loss = self.model(batch + torch.randint(3, batch.shape)).sum() * self.context.get_hparam("scale")
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss}

    def evaluate_batch(self, batch):
        return {"loss": self.model(batch).sum()}
