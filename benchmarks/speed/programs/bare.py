"""The tiny model in a bare loop. `python -m programs.bare EPOCHS` trains it, and prints when its first batch began."""

import sys
import time
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from programs.notes import timed

EPOCH, TURNS = 500, 60


def tiny_model() -> tuple[nn.Module, torch.optim.Optimizer]:
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def tiny_loader(kind: Any = DataLoader) -> Any:
    return kind(TensorDataset(torch.randn(8 * EPOCH, 16), torch.randint(4, (8 * EPOCH,))), batch_size=8)


class BareLoop:
    def __init__(self) -> None:
        (self.model, self.optimizer), self.loader = tiny_model(), tiny_loader()

    def loss_of(self, batch: Any) -> Any:
        return nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def epoch(self) -> list[float]:
        losses = []
        for batch in self.loader:
            loss = self.loss_of(batch)
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    def train(self, epochs: int) -> float:
        """Return the last loss."""
        return [self.epoch()[-1] for _ in range(epochs)][-1]


class Turns:
    """A trainer calls `take` after each epoch. Each turn is its time since the last, and then a bare epoch's."""

    def __init__(self, bare: BareLoop | None = None) -> None:
        self.times: list[tuple[float, float]] = []
        self._bare = bare or BareLoop()
        self._since = time.perf_counter()

    def take(self) -> None:
        self.times.append((time.perf_counter() - self._since, timed(self._bare.epoch)))
        self._since = time.perf_counter()


if __name__ == "__main__":
    loop = BareLoop()
    print(time.time())
    for _ in range(int(sys.argv[1])):
        loop.epoch()
