"""A small CNN on scikit-learn's 1,797 handwritten digits, shuffled and augmented in loader workers."""

import math
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Dataset

from trial_api import DataLoader, LRScheduler, PyTorchTrial, PyTorchTrialContext

HELD_OUT = 360
Example = tuple[torch.Tensor, torch.Tensor]


class Digits(Dataset[Example]):
    def __init__(self, training: bool) -> None:
        digits = load_digits()
        order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
        chosen = order[HELD_OUT:] if training else order[:HELD_OUT]
        self.images = torch.tensor(digits.images, dtype=torch.float32)[chosen, None] / 16
        self.labels = torch.tensor(digits.target)[chosen]
        self.augments = training

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Example:
        image = self.images[index]
        return jittered(image) if self.augments else image, self.labels[index]


def jittered(image: torch.Tensor) -> torch.Tensor:
    """Turned by up to 10 degrees and moved by up to half a pixel. Plain `torch.rand` resumes exactly."""
    turn, right, down = (torch.rand(3) * 2 - 1).tolist()
    cos, sin = math.cos(math.radians(10 * turn)), math.sin(math.radians(10 * turn))
    transform = torch.tensor([[[cos, -sin, right / 8], [sin, cos, down / 8]]])
    grid = F.affine_grid(transform, [1, 1, 8, 8], align_corners=False)
    return F.grid_sample(image[None], grid, align_corners=False)[0]


def block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())


class DigitsTrial(PyTorchTrial):
    def __init__(self, context: PyTorchTrialContext) -> None:
        self.context = context
        width = context.get_hparam("width")
        self.model = context.wrap_model(
            nn.Sequential(
                block(1, width),
                block(width, 2 * width),
                nn.MaxPool2d(2),
                nn.Flatten(),
                nn.Dropout(context.get_hparam("dropout")),
                nn.Linear(2 * width * 4 * 4, 10),
            )
        )
        self.optimizer = context.wrap_optimizer(torch.optim.AdamW(self.model.parameters(), context.get_hparam("lr")))
        decay = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, gamma=0.9)
        context.wrap_lr_scheduler(decay, LRScheduler.StepMode.STEP_EVERY_EPOCH)

    def build_training_data_loader(self) -> DataLoader[Example]:
        batch_size = self.context.get_per_slot_batch_size()
        return DataLoader(Digits(training=True), batch_size, shuffle=True, num_workers=2, persistent_workers=True)

    def build_validation_data_loader(self) -> DataLoader[Example]:
        return DataLoader(Digits(training=False), batch_size=HELD_OUT // 4)  # equal batches, so their mean is exact

    def train_batch(self, batch: Example, epoch_idx: int, batch_idx: int) -> dict[str, Any]:
        images, labels = batch
        loss = F.cross_entropy(self.model(images), labels)
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss}

    def evaluate_batch(self, batch: Example, batch_idx: int) -> dict[str, Any]:
        images, labels = batch
        logits = self.model(images)
        return {"accuracy": (logits.argmax(1) == labels).float().mean(), "loss": F.cross_entropy(logits, labels)}
