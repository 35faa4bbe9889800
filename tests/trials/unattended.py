"""Trials that go wrong while nobody watches."""

import os
import time

import torch
from noisy import HELD, RELEASED, Noisy, first_time, rank

from trial_api import PyTorchCallback, PyTorchTrial


class Diverges(Noisy):
    """Its loss is NaN at the batches in `nan_at`. With `once`, the fault is like a machine's, and passes."""

    def loss(self, batch, batch_idx):
        is_bad = batch_idx in self.hparams.get("nan_at", ()) and rank() == self.plan.get("rank", 0)
        is_bad = is_bad and (not self.plan.get("once") or first_time(f"nan-{batch_idx}"))
        return super().loss(batch, batch_idx) * (self.hparams.get("factor", float("nan")) if is_bad else 1)


class LooksBestAndDiverges(Noisy):
    def loss(self, batch, batch_idx):
        loss, is_first = super().loss(batch, batch_idx), self.context.get_trial_id() == 1
        if batch_idx is None:
            return loss - 100 * is_first
        return loss * (float("nan") if is_first and batch_idx == 2 else 1)


class SpoiledByAHook(Noisy):
    def build_callbacks(self):
        class Hooked(PyTorchCallback):
            pass

        setattr(Hooked, self.hparams["hook"], lambda *_, **__: self.model[0].bias.data.fill_(float("nan")))
        return {"spoils": Hooked()}


class SpoilsItsStatistics(Noisy):
    def loss(self, batch, batch_idx):
        return super().loss((batch[0] * (float("nan") if batch_idx == 5 else 1), *batch[1:]), batch_idx)


class HasInfinities(Noisy):
    def build_model(self):
        model = super().build_model()
        model.forbidden = torch.nn.Parameter(torch.tensor([0, -torch.inf]))
        return model


class Swaps(PyTorchCallback):
    """Validates other weights than those that train, as an average of the weights is often used."""

    def __init__(self, weight):
        self.weight, self.validations = weight, 0

    def on_validation_start(self):
        self.validations += 1
        self.weight.data.mul_(2)

    def on_validation_end(self, metrics):
        self.weight.data.div_(2)

    def state_dict(self):
        return {"validations": self.validations}

    def load_state_dict(self, state_dict):
        self.validations = state_dict["validations"]


class FailsInValidation(Noisy):
    def build_callbacks(self):
        return {"swaps": Swaps(self.model[0].weight)} if self.hparams.get("swaps") else {}

    def evaluate_batch(self, batch):
        if self.hparams.get("writes_one"):
            self.model[0].weight[1001, 1] += 1
        if self.context.current_train_batch() + 1 == self.plan.get("typo_at") and rank() in self.plan.get("ranks", [0]):
            return self.modle(batch)
        return super().evaluate_batch(batch)


class FailsOnTheFullDataset(Noisy):
    evaluate_batch = PyTorchTrial.evaluate_batch

    def evaluate_full_dataset(self, data_loader):
        return {"loss": self.model(torch.ones(2, 99))}


class Gated(Noisy):
    """Stands still at `gate_at` until it is released."""

    def follow_plan(self, batches):
        super().follow_plan(batches)
        while batches == self.plan.get("gate_at") and not RELEASED.exists():
            HELD.touch()
            time.sleep(0.02)


class Waits(PyTorchCallback):
    def on_checkpoint_upload_end(self, uuid):
        """Having this hook makes training wait for each save."""


class SavesAtOnce(Noisy):
    def build_callbacks(self):
        return super().build_callbacks() | {"waits": Waits()}


class AllAtOnce(Diverges, Gated, SavesAtOnce):
    pass


class LosesItsServer(Noisy):
    def follow_plan(self, batches):
        if batches == 6 and (first_time("refused") or first_time("refused again")):
            raise RuntimeError("no data") from ConnectionRefusedError()


class Greedy(Noisy):
    def follow_plan(self, batches):
        if batches == 3:
            torch.empty(1 << 50, dtype=torch.uint8, device=self.context.device)


class Floods(Noisy):
    def follow_plan(self, batches):
        os.write(1, b"a line\n" * 20_000)
        super().follow_plan(batches)


class Breaks(Noisy):
    def follow_plan(self, batches):
        if batches == 7:
            breakpoint()


class ReadsTheClock(Noisy):
    def loss(self, batch, batch_idx):
        return super().loss(batch, batch_idx) * (1 + os.getpid() / 1e7)
