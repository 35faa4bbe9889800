import random

import torch

from trial_api import DataLoader, LRScheduler, PyTorchCallback, PyTorchTrial


class Epochs(PyTorchCallback):
    ended = 0

    def on_training_epoch_end(self, epoch_idx):
        self.ended += 1

    def state_dict(self):
        return {"ended": self.ended}

    def load_state_dict(self, state_dict):
        self.ended = state_dict["ended"]


class Sample(PyTorchTrial):
    def __init__(self, context):
        self.context = context
        self.model = context.wrap_model(torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Dropout(0.5)))
        self.optimizer = context.wrap_optimizer(torch.optim.Adam(self.model.parameters(), 0.1))
        scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.5)
        context.wrap_lr_scheduler(scheduler, LRScheduler.StepMode.STEP_EVERY_OPTIMIZER_STEP)
        self.generator = context.wrap_state("generator", random.Random(1))
        self.total = context.wrap_reducer(sum, "total", for_validation=False)
        self.epochs = Epochs()

    def build_callbacks(self):
        return {"epochs": self.epochs}

    def build_training_data_loader(self):
        return DataLoader(torch.arange(6.0)[:, None], batch_size=2, shuffle=True)

    def build_validation_data_loader(self):
        return [torch.ones(1, 1)]

    def train_batch(self, batch, epoch_idx, batch_idx):
        loss = self.model(batch + self.generator.random()).square().mean()
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        self.total.update(batch.sum().item())
        return {"loss": loss, "ended": self.epochs.ended}

    def evaluate_batch(self, batch):
        return {"loss": self.model(batch).square().mean()}
