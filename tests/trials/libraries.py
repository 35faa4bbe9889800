"""Trials for what only Horovod or XLA has."""

import torch
from noisy import Noisy, note
from ranks import Adversarial, Calm, Everything, Still
from torch import nn
from torch.utils.checkpoint import checkpoint

from trial_api import DataLoader, LRScheduler, PyTorchCallback


class CallsHorovod(Calm):
    def after_optimizer(self):
        import horovod.torch as hvd

        hvd.init()
        note("horovod", hvd.rank(), hvd.size(), hvd.allreduce(torch.tensor(float(hvd.rank())), name="mine").item())


class Overrides(Adversarial):
    """The critic has two backward passes in a batch, compressed gradients, and their sum over batches."""

    def after_optimizer(self):
        self.critic = self.context.wrap_model(nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1)))
        self.critics_optimizer = self.context.wrap_optimizer(
            torch.optim.SGD(self.critic.parameters(), 0.05),
            backward_passes_per_step=2,
            fp16_compression=True,
            average_aggregated_gradients=False,
        )

    def step(self, batch, batch_idx):
        self.context.backward(loss := self.loss(batch, batch_idx) + self.critic(batch[1]).mean())
        self.context.backward(self.critic(batch[1]).square().mean())
        self.context.step_optimizer(self.optimizer)
        self.context.step_optimizer(self.critics_optimizer)
        return loss


class AccumulatesByItself(Calm):
    def __init__(self, context):
        self.context, self.hparams, self.plan = context, context.get_hparams(), context.get_data_config()
        self.model = context.wrap_model(self.build_model())
        self.optimizer = context.wrap_optimizer(self.build_optimizer(), backward_passes_per_step=3)

    def step(self, batch, batch_idx):
        self.context.backward(loss := self.loss(batch, batch_idx))
        if batch_idx % 3 == 2:
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
            self.context.step_optimizer(self.optimizer)
        return loss


class Awkward(Calm):
    """Its parameters are held elsewhere too, and one has a hook."""

    def build_model(self):
        model = nn.ModuleList([nn.LSTM(3, 4), nn.utils.weight_norm(nn.Linear(4, 1))])
        model[1].bias.register_hook(torch.zeros_like)
        return model

    def predict(self, inputs):
        return self.model[1](self.model[0](inputs[None])[0][0])


class ComesByTwice(Calm):
    def predict(self, inputs):
        hidden = checkpoint(self.model[2], self.model[0](inputs), use_reentrant=True)
        return self.model[4](checkpoint(self.model[2], hidden, use_reentrant=True))


class InBf16(Calm):
    def build_model(self):
        return super().build_model().bfloat16()

    def predict(self, inputs):
        return self.model(inputs.bfloat16())


class OwnScaler(Calm):
    def before_model(self):
        self.scaler = self.context.wrap_scaler(torch.amp.GradScaler("cpu", growth_interval=2))

    def step(self, batch, batch_idx):
        overflows = batch_idx == 3 and self.context.distributed.rank == 0
        self.context.backward(self.scaler.scale((loss := self.loss(batch, batch_idx)) * (1e38 if overflows else 1)))
        self.scaler.unscale_(self.optimizer)
        self.context.step_optimizer(self.optimizer, scaler=self.scaler)
        self.scaler.update()
        return loss


def mark(trial):
    first, second = (layer for layer in trial.model if isinstance(layer, nn.Linear) and layer.out_features > 1)
    trial.context.mark_sharding(first.weight, ("model", None))
    trial.context.mark_sharding(second.weight, ("data", "model"))


class Marked(Everything):
    def after_optimizer(self):
        mark(self)
        super().after_optimizer()


class CalmlyMarked(Calm):
    after_optimizer = mark

    def build_callbacks(self):
        callback = PyTorchCallback()
        callback.on_checkpoint_load_start = lambda checkpoint: None
        return {"looks": callback} if self.hparams.get("hook") else {}


class AddsALoss(Noisy):
    """Its second head has no gradient, and so no optimizer state, before the second epoch."""

    def build_model(self):
        body = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.2), nn.Tanh())
        return nn.ModuleDict({"body": body, "first": nn.Linear(8, 1), "second": nn.Linear(8, 4)})

    def after_optimizer(self):
        self.context.mark_sharding(self.model["body"][0].weight, ("model", None))
        self.context.mark_sharding(self.model["second"].weight, (None, "model"))

    def build_training_data_loader(self):
        return DataLoader(Still(18), shuffle=True, **self.loader_options())

    def loss(self, batch, batch_idx):
        hidden = self.model["body"](batch[0])
        loss = nn.functional.mse_loss(self.model["first"](hidden), batch[1])
        return loss + self.model["second"](hidden).square().mean() if (batch_idx or 0) >= 3 else loss


class Counts(Calm):
    """Notes XLA's counters before each batch, and itself reads nothing from the device."""

    def build_model(self):
        return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))

    def after_optimizer(self):
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 100)
        self.context.wrap_lr_scheduler(schedule, LRScheduler.StepMode.STEP_EVERY_BATCH)

    def train_batch(self, batch, epoch_idx, batch_idx):
        from torch_xla.core.xla_model import wait_device_ops
        from torch_xla.debug import metrics

        wait_device_ops()  # a run is counted when it ends

        def calls(*names):
            return sum((metrics.metric_data(name) or [0])[0] for name in names)

        fallbacks = [name for name in metrics.counter_names() if name.startswith("aten::")]
        runs = calls("ExecuteTime", "ExecuteReplicatedTime")
        note("counters", calls("CompileTime"), runs, calls("TransferFromDeviceTime"), fallbacks)
        self.context.backward(loss := self.loss(batch, batch_idx))
        self.context.step_optimizer(self.optimizer, lambda parameters: nn.utils.clip_grad_norm_(parameters, 1))
        return {"loss": loss, "largest": batch[0].max()}
