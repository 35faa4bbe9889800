"""The trial that most tests run or extend. It draws from every generator, and can pause or kill itself."""

import json
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

from trial_api import DataLoader, PyTorchCallback, PyTorchTrial

# In the experiment's folder, so that they are the same for all its trials.
HELD, RELEASED = Path("../../held"), Path("../../released")


def rank():
    return int(os.environ.get("RANK", 0))


def note(*details):
    with Path(f"journal{rank() or ''}.jsonl").open("a") as journal:
        journal.write(json.dumps(details) + "\n")


def first_time(what):
    """True once in a trial's life, however many processes it takes."""
    marker = Path(f"done-{what}")
    if marker.exists():
        return False
    marker.touch()
    return True


def wait_for_a_checkpoint():
    while not any('"event": "checkpoint"' in log.read_text() for log in Path("..").glob("*/events.jsonl")):
        time.sleep(0.01)


def noise():
    return random.random() + np.random.rand() + torch.rand(()).item()


def record(index, jitter):
    return torch.tensor([index / 10, jitter, 1.0]), torch.tensor([index % 3 / 3]), index


class Records(torch.utils.data.Dataset):
    def __init__(self, size=18):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return record(int(index), noise())


class Epochs(PyTorchCallback):
    def __init__(self):
        self.events = []

    def on_training_start(self):
        noise()

    def on_training_epoch_start(self, epoch_idx):
        self.events.append(("start", epoch_idx))
        note("epoch", "start", epoch_idx)

    def on_training_epoch_end(self, epoch_idx):
        self.events.append(("end", epoch_idx))
        note("epoch", "end", epoch_idx)

    def on_training_workload_end(self, avg_metrics, batch_metrics):
        noise()

    def on_validation_end(self, metrics):
        noise()

    def state_dict(self):
        noise()
        return {"events": self.events}

    def load_state_dict(self, state_dict):
        noise()
        self.events = state_dict["events"]


class Noisy(PyTorchTrial):
    def __init__(self, context):
        self.context = context
        self.hparams = context.get_hparams()
        self.plan = context.get_data_config()
        self.before_model()
        self.model = context.wrap_model(self.build_model())
        self.optimizer = context.wrap_optimizer(self.build_optimizer())
        self.after_optimizer()

    def before_model(self):
        pass

    def after_optimizer(self):
        pass

    def build_model(self):
        width = self.hparams.get("width", 8)
        return nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, 1))

    def build_optimizer(self):
        return getattr(torch.optim, self.hparams.get("optimizer", "Adam"))(self.model.parameters(), lr=0.01)

    def loader_options(self):
        return {"batch_size": self.context.get_per_slot_batch_size(), **self.hparams.get("loader", {})}

    def build_training_data_loader(self):
        return DataLoader(Records(), shuffle=True, **self.loader_options())

    def build_validation_data_loader(self):
        return DataLoader(Records(7), **self.loader_options())

    def build_callbacks(self):
        return {"epochs": Epochs()}

    def loss(self, batch, batch_idx):
        inputs, targets, _ = batch
        return nn.functional.mse_loss(self.model(inputs + noise() / 100).float(), targets)

    def step(self, batch, batch_idx):
        loss = self.loss(batch, batch_idx)
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss}

    def train_batch(self, batch, epoch_idx, batch_idx):
        note("batch", batch_idx, batch[2].tolist(), batch[0][:, 1].tolist())
        note("lr", float(self.optimizer.param_groups[0]["lr"]))
        metrics = self.step(batch, batch_idx)
        self.follow_plan(batch_idx + 1)
        return metrics

    def evaluate_batch(self, batch):
        return {"loss": self.loss(batch, None)}

    def follow_plan(self, batches):
        if rank() != self.plan.get("rank", 0):
            return
        time.sleep(self.plan.get("sleep", 0))
        if batches in self.plan.get("pause_at", ()) and first_time(f"pause-{batches}"):
            os.kill(os.getpid(), signal.SIGTERM)
        if batches == self.plan.get("saved_by"):
            wait_for_a_checkpoint()
        if batches in self.plan.get("kill_at", ()) and first_time(f"kill-{batches}"):
            os.kill(os.getpid(), signal.SIGKILL)
        if batches == self.plan.get("raise_at"):
            raise RuntimeError("the trial's own mistake")
        if batches >= self.plan.get("hold_at", float("inf")) and not RELEASED.exists():
            HELD.touch()
            time.sleep(self.plan.get("crawl", 0.2))  # crawls instead of blocking, so that a pause gets through
