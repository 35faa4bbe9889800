"""Trials that call `configure_apex_amp`, and one that does by hand what Apex's O2 does."""

import copy

import torch
from noisy import Noisy, note
from ranks import Calm
from torch import nn
from torch.utils.checkpoint import checkpoint


class Level(Calm):
    """Its loss overflows in the batches `hparams.overflows`, on rank `hparams.rank`."""

    def build_model(self):
        return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 1))

    def after_optimizer(self):
        if "apex" in self.hparams:
            self.model, self.optimizer = self.context.configure_apex_amp(
                self.model, self.optimizer, **self.hparams["apex"]
            )

    def loss(self, batch, batch_idx):
        overflows = batch_idx in self.hparams.get("overflows", ())
        overflows = overflows and self.context.distributed.rank == self.hparams.get("rank", 0)
        return super().loss(batch, batch_idx) * (float("inf") if overflows else 0.01)


class Plain(Level):
    build_model = Calm.build_model


class Watched(Level):
    def after_optimizer(self):
        super().after_optimizer()
        for name, layer in (("linear", self.model[0]), ("norm", self.model[1]), ("model", self.model)):
            layer.register_forward_hook(lambda _, inputs, output, name=name: note(name, str(output.dtype)))

    def step(self, batch, batch_idx):
        self.context.backward(loss := self.loss(batch, batch_idx))
        note("gradient", self.optimizer.param_groups[0]["params"][-1].grad.item())
        self.optimizer.step()
        self.optimizer.zero_grad()
        note("weight", self.model[3].bias.item())
        return loss


class Edits(Level):
    """It uses a weight outside any layer, has a sparse gradient, and clamps its weights after each step."""

    def build_model(self):
        return nn.ModuleList([nn.Embedding(24, 3, sparse=True), nn.Linear(3, 1)])

    def build_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), 0.05)

    def loss(self, batch, batch_idx):
        rows = self.model[0](batch[2])
        return checkpoint(lambda: rows @ self.model[1].weight.T, use_reentrant=False).float().mean() / 8

    def step(self, batch, batch_idx):
        metrics = super().step(batch, batch_idx)
        self.model[0].weight.data.clamp_(-0.5, 0.5)
        return metrics


class O2ByHand(Level):
    def after_optimizer(self):
        self.half = self.context.wrap_state("half", copy.deepcopy(self.model))
        self.half[0].half(), self.half[3].half()

    def predict(self, inputs):
        return self.half(inputs.half())

    def step(self, batch, batch_idx):
        loss = self.loss(batch, batch_idx)
        (loss * 2**16).backward()
        for master, weight in zip(self.model.parameters(), self.half.parameters(), strict=True):
            master.grad, weight.grad = weight.grad.float() / 2**16, None
        self.optimizer.step()
        self.half.load_state_dict(dict(self.model.named_parameters()), strict=False)
        return loss

    def evaluate_batch(self, batch):
        return {"loss": 0}


class TwoLosses(Level):
    def step(self, batch, batch_idx):
        self.context.backward(self.loss(batch, batch_idx) / 2)
        self.context.backward(loss := self.loss(batch, None) / 2)
        self.context.step_optimizer(self.optimizer)
        return loss


class OverflowsAfterItsStep(Level):
    """So the step that is skipped is the next batch's."""

    def step(self, batch, batch_idx):
        self.context.backward(loss := self.loss(batch, None))
        self.context.step_optimizer(self.optimizer)
        self.context.backward(self.loss(batch, batch_idx))
        return loss


class Dropping(Noisy):
    def after_optimizer(self):
        self.context.configure_apex_amp([self.model], [self.optimizer], **self.hparams["apex"])
