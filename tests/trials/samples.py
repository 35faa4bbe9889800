"""The trial behind the sample checkpoints of other tools. It notes its state as training starts."""

import copy
import hashlib

import torch
from noisy import Noisy, note
from torch import nn

from trial_api import DataLoader, LRScheduler, PyTorchCallback, PyTorchTrial


def network(width=16):
    return nn.Sequential(nn.Linear(8, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, 4))


class Heads(nn.ModuleDict):
    def __init__(self):
        super().__init__({"trunk": nn.Linear(8, 16), "head_a": nn.Linear(16, 4), "head_b": nn.Linear(16, 4)})

    def forward(self, inputs):
        return self.head_a(self.trunk(inputs)) + self.head_b(self.trunk(inputs))


def digest(tensor):
    tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return hashlib.sha256(tensor.detach().cpu().numpy().tobytes()).hexdigest()


def digests(module):
    return {name: digest(tensor) for name, tensor in module.state_dict().items()}


class Counter(PyTorchCallback):
    state = None

    def state_dict(self):
        return self.state or {"fresh": True}

    def load_state_dict(self, state_dict):
        self.state = state_dict


class Witness(PyTorchCallback):
    def __init__(self, trial):
        self.trial = trial

    def on_training_start(self):
        context = self.trial.context
        names = {p: name for model in context.models for name, p in model.named_parameters()}
        optimizers = [
            {
                names[p]: {k: int(v) if k == "step" else digest(v) for k, v in slots.items()}
                for p, slots in each.state.items()
            }
            for each in context.optimizers
        ]
        state = {
            "batch": context.get_initial_batch(),
            "models": [digests(model) for model in context.models],
            "optimizers": optimizers,
            "lr": [[group["lr"] for group in each.param_groups] for each in context.optimizers],
            "last_epochs": [each.state_dict()["last_epoch"] for each in context.lr_schedulers],
            "scaler": context._scaler and context._scaler.state_dict(),
            "counter": self.trial.counter.state,
            "rng": digest(torch.get_rng_state()),
            "ema": digests(self.trial.ema) if self.trial.ema else None,
        }
        note("start", state)


class Sample(PyTorchTrial):
    def __init__(self, context):
        self.context, hparams = context, context.get_hparams()
        self.plan, self.counter = context.get_data_config(), Counter()
        if hparams.get("scaler"):
            context.wrap_scaler(torch.amp.GradScaler("cpu"))
        for name in hparams.get("models", ["model"]):
            model = context.wrap_model(Heads() if hparams.get("heads") else network(hparams.get("width", 16)))
            setattr(self, name, model)
            optimizer = context.wrap_optimizer(torch.optim.Adam(model.parameters(), lr=hparams.get("lr", 0.01)))
            if hparams.get("mode", "STEP_EVERY_BATCH"):
                mode = LRScheduler.StepMode[hparams.get("mode", "STEP_EVERY_BATCH")]
                context.wrap_lr_scheduler(torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5), mode)
        self.ema = context.wrap_state("ema", copy.deepcopy(model)) if hparams.get("ema") else None

    def build_callbacks(self):
        return {"witness": Witness(self)} | (
            {"counter": self.counter} if self.context.get_hparams().get("counter") else {}
        )

    def build_training_data_loader(self):
        return DataLoader(torch.arange(64.0)[:, None].repeat(1, 8) / 64, batch_size=8 // self.context.distributed.size)

    build_validation_data_loader = build_training_data_loader

    def train_batch(self, batch, epoch_idx, batch_idx):
        note("batch", batch_idx, epoch_idx, round(batch[0, 0].item() * 64))
        for model, optimizer in zip(self.context.models, self.context.optimizers, strict=True):
            loss = model(batch).square().mean()
            self.context.backward(loss)
            self.context.step_optimizer(optimizer)
        Noisy.follow_plan(self, batch_idx + 1)
        return loss

    def evaluate_batch(self, batch):
        return {"loss": self.context.models[0](batch).square().mean()}


class Renamer(PyTorchCallback):
    def on_checkpoint_load_start(self, checkpoint):
        (weights,) = checkpoint["models_state_dict"]
        checkpoint["models_state_dict"] = [{name.replace("last.", "4."): value for name, value in weights.items()}]


class Renaming(Sample):
    def build_callbacks(self):
        return super().build_callbacks() | {"renamer": Renamer()}
