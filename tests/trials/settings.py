"""Trials whose optimizer, schedule and other objects are built from their hyperparameters and their length."""

import time

import torch
from noisy import Noisy, note
from torch.optim import lr_scheduler as schedules

from trial_api import LRScheduler, PyTorchCallback

MODES = LRScheduler.StepMode


class Homemade:
    """A scheduler that is none of torch's, and has no `last_epoch`."""

    def __init__(self, optimizer, total):
        self.optimizer, self.base, self.total, self.steps = optimizer, optimizer.param_groups[0]["lr"], total, 0

    def step(self):
        self.steps += 1
        self.optimizer.param_groups[0]["lr"] = self.base * (1 - self.steps / self.total)

    def state_dict(self):
        return {"base": self.base, "total": self.total, "steps": self.steps}

    def load_state_dict(self, state):
        vars(self).update(state)


def schedule(kind, optimizer, total):
    rate = optimizer.param_groups[0]["lr"]
    return {
        "step": lambda: schedules.StepLR(optimizer, 2, 0.5),
        "milestones": lambda: schedules.MultiStepLR(optimizer, [total // 4, total // 2], 0.5),
        "cosine": lambda: schedules.CosineAnnealingLR(optimizer, total),
        "lambda": lambda: schedules.LambdaLR(optimizer, lambda step: min(step / 2, 1 - step / total)),
        "one_cycle": lambda: schedules.OneCycleLR(optimizer, rate, total_steps=total),
        "sequential": lambda: schedules.SequentialLR(
            optimizer,
            [schedules.LinearLR(optimizer, 0.1, total_iters=2), schedules.CosineAnnealingLR(optimizer, total - 2)],
            [2],
        ),
        "homemade": lambda: Homemade(optimizer, total),
    }[kind]()


class Keeper(PyTorchCallback):
    """It steps and saves a scheduler that the trial does not wrap."""

    def __init__(self, scheduler):
        self.scheduler, self.began = scheduler, time.time()

    def state_dict(self):
        return self.scheduler.state_dict()

    def load_state_dict(self, state_dict):
        self.scheduler.load_state_dict(state_dict)


class Average:
    def __init__(self, decay):
        self.decay, self.updates = decay, 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Tuned(Noisy):
    def build_optimizer(self):
        options = {"lr": self.hparams["lr"], **self.hparams.get("options", {})}
        return getattr(torch.optim, self.hparams.get("optimizer", "Adam"))(self.model.parameters(), **options)

    def after_optimizer(self):
        total = self.context.get_experiment_config()["searcher"]["max_length"]["batches"]
        self.kind, self.keeper = self.hparams.get("schedule"), None
        self.average = self.context.wrap_state("average", Average(self.hparams.get("decay", 0.9)))
        self.average.half_life = 2 * self.hparams.get("scale", 1)
        self.model.register_buffer("temperature", torch.tensor(1 / self.hparams.get("scale", 1)))
        if self.kind == "plateau":
            plateau = schedules.ReduceLROnPlateau(self.optimizer, factor=0.5, patience=1)
            self.plateau = self.context.wrap_lr_scheduler(plateau, MODES.MANUAL_STEP)
            if self.hparams.get("warms_up"):
                warm_up = schedules.LinearLR(self.optimizer, 0.1, total_iters=total)
                self.context.wrap_lr_scheduler(warm_up, MODES.STEP_EVERY_BATCH)
        elif self.kind == "in_a_callback":
            self.keeper = Keeper(schedule("cosine", self.optimizer, total))
        elif self.kind == "as_state":
            self.own = self.context.wrap_state("own", Homemade(self.optimizer, total))
        elif self.kind not in (None, "by_hand"):
            self.context.wrap_lr_scheduler(schedule(self.kind, self.optimizer, total), MODES.STEP_EVERY_BATCH)

    def build_callbacks(self):
        return {"keeper": self.keeper} if self.keeper else {}

    def step(self, batch, batch_idx):
        group = self.optimizer.param_groups[0]
        note("settings", {key: group.get(key) for key in ("betas", "weight_decay", "eps")})
        note("average", {"decay": self.average.decay, "updates": self.average.updates})
        note("derived", self.average.half_life, self.model.temperature.item())
        metrics = super().step(batch, batch_idx) | {"lr": group["lr"]}
        self.average.updates += 1
        if self.kind == "plateau":
            self.plateau.step(1.0)
        elif self.kind == "by_hand":
            group["lr"] *= 0.5
            group["eps"] *= 2
        elif self.kind == "as_state":
            self.own.step()
        elif self.keeper:
            self.keeper.scheduler.step()
        return metrics
