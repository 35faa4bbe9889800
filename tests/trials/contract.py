"""A one-weight model whose every number can be worked out by hand, and ways to misuse the API."""

import json
import sys
from pathlib import Path

import torch
from noisy import Noisy, first_time, note
from torch import nn

import trial_api
from trial_api import DataLoader, InvalidHP, LRScheduler, PyTorchCallback, PyTorchTrial, Reducer


class OneWeight(PyTorchTrial):
    """The gradient of batch b is b + 1, and the learning rate is 1."""

    def __init__(self, context):
        self.context = context
        self.hparams = context.get_hparams()
        self.model = context.wrap_model(nn.Linear(1, 1, bias=False))
        nn.init.zeros_(self.model.weight)
        self.optimizer = context.wrap_optimizer(torch.optim.SGD(self.model.parameters(), lr=1))
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: 1)
        mode = LRScheduler.StepMode[self.hparams.get("mode", "MANUAL_STEP")]
        assert context.wrap_lr_scheduler(self.scheduler, mode, self.hparams.get("frequency", 1)) is self.scheduler

    def build_training_data_loader(self):
        return DataLoader(range(self.hparams.get("records", 10)))

    def build_validation_data_loader(self):
        return DataLoader(range(7), batch_size=3)

    def train_batch(self, *, batch, epoch_idx, batch_idx):
        context = self.context
        note("steps", self.scheduler.last_epoch)
        assert (context.current_train_batch(), context.current_train_epoch()) == (batch_idx, epoch_idx)
        note("position", epoch_idx, context.is_epoch_start(), context.is_epoch_end())
        assert self.model.training
        context.backward(self.model.weight.sum() * (batch_idx + 1))
        limit = self.hparams.get("clip")
        clip = (lambda parameters: nn.utils.clip_grad_value_(parameters, limit)) if limit else None
        context.step_optimizer(self.optimizer, clip)
        note("weight", self.model.weight.item())
        if batch_idx + 1 == self.hparams.get("stop_at"):
            context.set_stop_requested(True)
        if batch_idx + 1 == self.hparams.get("invalid_at"):
            raise InvalidHP("diverged")
        return {"loss": batch_idx, "odd": batch_idx if batch_idx % 2 else None, "text": "x", "array": batch.repeat(2)}

    def evaluate_batch(self, *, batch, batch_idx):
        assert not self.model.training
        assert not torch.is_grad_enabled()
        losses = self.hparams.get("losses")
        loss = losses[self.context.current_train_batch()] if losses else batch.float().mean()
        return {"loss": float(loss), "sum": batch.sum(), "max": batch, "min": batch_idx}

    def evaluation_reducer(self):
        return {"loss": Reducer.AVG, "sum": Reducer.SUM, "max": Reducer.MAX, "min": Reducer.MIN}


class Recorder(PyTorchCallback):
    def __init__(self, name):
        self.name = name

    def __getattribute__(self, hook):
        if not (hook.startswith("on_") and hasattr(PyTorchCallback, hook)):
            return super().__getattribute__(hook)

        def record(*args, **kwargs):
            note("hook", self.name, hook, [arg for arg in args if isinstance(arg, int)], sorted(kwargs))

        return record


class Recorded(Noisy):
    def build_callbacks(self):
        return {"a": Recorder("a"), "b": Recorder("b")}


class Editor(PyTorchCallback):
    def __init__(self, trial):
        self.trial = trial

    def on_training_epoch_start(self):
        note("old-style hook")

    def on_checkpoint_save_start(self, checkpoint):
        note("keys", sorted(checkpoint))
        note("optimizer", checkpoint["optimizers_state_dict"][0]["param_groups"][0]["params"])
        checkpoint["kept_aside"] = checkpoint["models_state_dict"][0].pop("weight") * 10

    def on_checkpoint_load_start(self, checkpoint):
        checkpoint["models_state_dict"][0]["weight"] = checkpoint["kept_aside"]
        checkpoint["optimizers_state_dict"][0]["param_groups"][0]["lr"] = 2

    def on_checkpoint_write_end(self, checkpoint_dir):
        manifest = json.loads(Path(checkpoint_dir, "manifest.json").read_text())
        note("written", manifest["progress"]["batches"], self.trial.context.current_train_batch() + 1)
        Path(checkpoint_dir, "notes.txt").write_text("mine")

    def on_checkpoint_upload_end(self, uuid):
        note("uploaded", uuid)


class Edited(OneWeight):
    def build_callbacks(self):
        return {"editor": Editor(self)}


class FullDataset(Noisy):
    evaluate_batch = PyTorchTrial.evaluate_batch

    def evaluate_full_dataset(self, data_loader):
        return {"loss": sum(len(batch[0]) for batch in data_loader), "by_class": torch.tensor([1, 2])}


class Curious(Noisy):
    def after_optimizer(self):
        context = self.context
        note("ids", context.get_experiment_id(), context.get_trial_id(), context.get_trial_seed())
        note("config", context.get_experiment_config())
        note("sizes", context.get_global_batch_size(), context.get_per_slot_batch_size())
        note("ranks", context.distributed.rank, context.distributed.get_size(), context.distributed.gather("x"))
        note("threads", torch.get_num_threads())
        note("arguments", sys.argv[1:])
        context.get_tensorboard_writer().add_scalar("mine", 1, 1)
        context.set_profiler(schedule=torch.profiler.schedule(wait=1, warmup=1, active=1, repeat=1))


class Misbehaving(Noisy):
    def after_optimizer(self):
        self.mistake = self.hparams["mistake"]
        mistakes = {
            "hparam": lambda: self.context.get_hparam("absent"),
            "early": self.context.current_train_batch,
            "late scaler": lambda: self.context.wrap_scaler(torch.amp.GradScaler("cpu")),
            "stateless": lambda: self.context.wrap_state("thing", [1]),
            "twice": lambda: [self.context.wrap_state("thing", self.model) for _ in range(2)],
            "plateau": lambda: self.context.wrap_lr_scheduler(
                torch.optim.lr_scheduler.ReduceLROnPlateau(self.optimizer), LRScheduler.StepMode.STEP_EVERY_EPOCH
            ),
            "unnamed reducer": lambda: self.context.wrap_reducer(sum),
            "clashing reducer": lambda: self.context.wrap_reducer(sum, "loss"),
            "typo": lambda: self.context.wrap_modle,
            "no optimizer": self.context.optimizers.clear,
        }
        mistakes.get(self.mistake, list)()
        if self.mistake == "invalid":
            raise InvalidHP("too wide")

    def step(self, batch, batch_idx):
        if self.mistake == "late wrap":
            self.context.wrap_state("late", self.model)
        if self.mistake == "keeps gradients":
            self.context.step_optimizer(self.optimizer, auto_zero_grads=False)
        if self.mistake == "unwrapped optimizer":
            self.context.step_optimizer(self.build_optimizer())
        if self.mistake == "direct step":
            self.optimizer.step()
        if self.mistake == "direct backward":
            self.loss(batch, batch_idx).backward()
            self.context.step_optimizer(self.optimizer)
        if self.mistake == "two steps":
            super().step(batch, batch_idx)
        if self.mistake == "bad event":
            with Path("../attempt-1/events.jsonl").open("a") as events:
                events.write('{"event": "unheard of"}\n')
        if self.mistake == "exit":
            sys.exit(0)
        if self.mistake == "flaky" and first_time("flaky"):
            raise ConnectionError("a passing fault")
        return None if self.mistake == "no metrics" else super().step(batch, batch_idx)

    def evaluate_batch(self, batch):
        return {"loss": 1, len(batch[0]): 1} if self.mistake == "uneven metrics" else super().evaluate_batch(batch)

    def build_callbacks(self):
        class Unsavable(PyTorchCallback):
            def state_dict(self):
                return {"function": lambda: None}

        return {"mine": Unsavable()} if self.mistake == "unsavable" else {}


class BothEvaluations(FullDataset):
    evaluate_batch = Noisy.evaluate_batch


class Unfinished(trial_api.PyTorchTrial):
    def __init__(self, context):
        pass
