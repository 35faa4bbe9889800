"""A trial with a large part that no optimizer touches."""

from pathlib import Path

import torch
from noisy import Noisy, note, wait_for_a_checkpoint
from torch import nn


class Frozen(Noisy):
    """At `writes_at` it changes one number of that part, through `.data`, before that batch's step."""

    def after_optimizer(self):
        tables = [nn.Parameter(torch.rand(1 << 17), requires_grad=False) for _ in range(4)]
        self.tables = self.context.wrap_model(nn.ParameterList(tables))

    def step(self, batch, batch_idx):
        if batch_idx == self.plan.get("writes_at"):
            self.tables[1].data[40_001] += 1
        if batch_idx == self.plan.get("damages_at"):
            wait_for_a_checkpoint()
            with next(Path("..").glob("checkpoints/*/*.unchanged-*.safetensors")).open("r+b") as file:
                file.seek(1000)
                file.write(b"damage")
        return super().step(batch, batch_idx)


class WritesEarly(Noisy):
    """Changes its weights before each step, while a GPU may still be copying them."""

    def build_model(self):
        return nn.Sequential(nn.Linear(3, 4096), nn.Linear(4096, 4096), nn.Linear(4096, 1))

    def step(self, batch, batch_idx):
        for parameter in self.model.parameters():
            parameter.data.mul_(0.99)
        return super().step(batch, batch_idx)


class Unhooked(Noisy):
    """Has no hook that is told of the checkpoint, so its bytes are checked as they are restored."""

    def before_model(self):
        if self.plan.get("asks"):
            note("initial", self.context.get_initial_batch())

    def build_callbacks(self):
        return {}


class Wrapped(torch.Tensor):
    """As a quantized weight is: it has no memory of its own."""

    @staticmethod
    def __new__(cls, inner):
        wrapped = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapped.inner = inner
        return wrapped

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = func(*(each.inner if isinstance(each, cls) else each for each in args), **kwargs or {})
        return cls(result) if isinstance(result, torch.Tensor) else result


class HoldsASubclass(Noisy):
    def build_model(self):
        (model := super().build_model()).register_buffer("table", Wrapped(torch.ones(1024)))
        return model
