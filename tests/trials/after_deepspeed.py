"""Goes on with the training of the samples `zero2` and `zero3`, in which each of two ranks had four records a step."""

import torch
from torch import nn

from trial_api import DataLoader, PyTorchTrial


def records(rank, step):
    return torch.randn(4, 5, generator=torch.Generator().manual_seed(2 * step + rank))


class AfterDeepSpeed(PyTorchTrial):
    def __init__(self, context):
        self.context = context
        self.model = context.wrap_model(nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)))
        first, _, last = self.model
        groups = [{"params": [first.weight, last.weight]}, {"params": [first.bias, last.bias], "weight_decay": 0.0}]
        self.optimizer = context.wrap_optimizer(torch.optim.AdamW(groups, lr=1e-2))

    def build_training_data_loader(self):
        rows = torch.cat([records(rank, step) for step in range(6) for rank in range(2)])
        return DataLoader(rows, self.context.get_per_slot_batch_size())

    build_validation_data_loader = build_training_data_loader

    def evaluate_batch(self, batch):
        return {"loss": nn.functional.mse_loss(self.model(batch), batch[:, :3])}

    def train_batch(self, batch, epoch_idx, batch_idx):
        metrics = self.evaluate_batch(batch)
        self.context.backward(metrics["loss"])
        self.context.step_optimizer(self.optimizer, lambda weights: nn.utils.clip_grad_norm_(weights, 1.0))
        return metrics
