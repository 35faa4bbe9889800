"""Trials for several ranks. Most run unchanged on one, which is what they are compared with."""

import copy
import statistics
import sys
import threading
from pathlib import Path

import psutil
import torch
from noisy import Noisy, Records, noise, note, rank, record
from torch import nn
from torch.utils.checkpoint import checkpoint

from trial_api import DataLoader, LRScheduler, PyTorchCallback, Reducer


class Tally(PyTorchCallback):
    """State that differs from rank to rank."""

    def __init__(self):
        self.draws = []

    def on_training_epoch_end(self, epoch_idx):
        self.draws.append(noise())

    def state_dict(self):
        return {"draws": self.draws}

    def load_state_dict(self, state_dict):
        self.draws = state_dict["draws"]


class Everything(Noisy):
    """Dropout, batch norm, a schedule, an average of the weights, a reducer and a callback."""

    def after_optimizer(self):
        schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 3, 0.7)
        self.context.wrap_lr_scheduler(schedule, LRScheduler.StepMode.STEP_EVERY_OPTIMIZER_STEP)
        self.average = self.context.wrap_state("average", copy.deepcopy(self.model))
        self.median = self.context.wrap_reducer(statistics.median, "median", for_validation=False)

    def build_model(self):
        width = self.hparams.get("width", 31)
        layers = nn.Linear(3, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, width), nn.Tanh()
        return nn.Sequential(*layers, nn.Linear(width, 1))

    def build_callbacks(self):
        return super().build_callbacks() | {"tally": Tally()}

    def step(self, batch, batch_idx):
        metrics = super().step(batch, batch_idx)
        self.median.update(metrics["loss"].item())
        with torch.no_grad():
            for slow, fast in zip(self.average.parameters(), self.model.parameters(), strict=True):
                slow.lerp_(fast, 0.1)
        return metrics


class ForgetsOnOneRank(Everything):
    def build_callbacks(self):
        tally = Tally()
        if rank() == 1:
            tally.load_state_dict = lambda state_dict: None
        return {"tally": tally}


class Still(Records):
    def __getitem__(self, index):
        return record(int(index), index % 5 / 5)


class Calm(Noisy):
    """Draws nothing, so that any number of ranks does the same sums, in another order."""

    def build_model(self):
        return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 1))

    def build_optimizer(self):
        kind, options = self.hparams.get("optimizer", ["SGD", {"momentum": 0.9}])
        return getattr(torch.optim, kind)(self.trained(), lr=0.05, **options)

    def trained(self):
        return self.model.parameters()

    def build_training_data_loader(self):
        return DataLoader(Still(24), shuffle=True, **self.loader_options())

    def build_validation_data_loader(self):
        return DataLoader(Still(7), self.hparams.get("validation_batch", 1))

    def predict(self, inputs):
        return self.model(inputs)

    def loss(self, batch, batch_idx):
        return nn.functional.mse_loss(self.predict(batch[0]).float(), batch[1])


def clip_by_hand(parameters):
    norm = sum(p.grad.norm().item() ** 2 for p in parameters) ** 0.5
    for parameter in parameters:
        parameter.grad.mul_(min(0.01 / norm, 1))


class Clips(Calm):
    def before_model(self):
        self.gain = nn.Parameter(torch.ones(()))  # outside the model, so never sharded

    def trained(self):
        return [self.gain, *self.model.parameters()]

    def predict(self, inputs):
        return self.model(inputs) * self.gain

    def step(self, batch, batch_idx):
        clips = (
            lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.01),
            lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.01, float("inf")),
            lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.01, foreach=False),
            lambda parameters: nn.utils.clip_grad_value_(parameters, 0.001),
            clip_by_hand,
        )
        loss = self.loss(batch, batch_idx)
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer, clip_grads=clips[batch_idx % len(clips)])
        return loss


class Overflows(Clips):
    def step(self, batch, batch_idx):
        loss = self.loss(batch, batch_idx)
        self.context.backward(loss)
        if batch_idx == 3:  # in one element, which one rank alone holds if the gradient is sharded
            gradient = self.model[4].bias.grad
            (gradient.to_local() if hasattr(gradient, "to_local") else gradient).fill_(float("inf"))
        self.context.step_optimizer(self.optimizer)
        return loss


class StepsByItself(Calm):
    def step(self, batch, batch_idx):
        loss = self.loss(batch, batch_idx)
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.05)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss


class SetsGradients(Calm):
    def step(self, batch, batch_idx):
        loss, parameters = self.loss(batch, batch_idx), list(self.model.parameters())
        for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
            parameter.grad = gradient
        self.context.step_optimizer(self.optimizer)
        return loss


class CallsLayers(Calm):
    def predict(self, inputs):
        return self.model[2:](self.model[:2](inputs))


class Heads(Calm):
    """Two models that take turns, and share a weight."""

    def build_model(self):
        heads = nn.ModuleList(super(Heads, self).build_model() for _ in range(2))
        heads[1][2].weight = heads[0][2].weight
        return heads

    def loss(self, batch, batch_idx):
        return nn.functional.mse_loss(self.model[(batch_idx or 0) % 2](batch[0]), batch[1])


class UsesAClosure(Calm):
    def step(self, batch, batch_idx):
        def closure():
            self.optimizer.zero_grad()
            loss = self.loss(batch, batch_idx)
            loss.backward()
            return loss

        return self.optimizer.step(closure)


class Probes(Calm):
    """Its validation is shuffled, and calls a copy of the model. Rank 0 draws more than the others."""

    def after_optimizer(self):
        self.reference = copy.deepcopy(self.model).requires_grad_(False)

    def build_validation_data_loader(self):
        return DataLoader(Still(7), shuffle=True)

    def build_callbacks(self):
        callback = PyTorchCallback()
        callback.on_validation_start = lambda: rank() or noise()
        return {"draws": callback}

    def evaluate_batch(self, batch):
        note("validated", batch[2].item(), noise())
        if self.hparams.get("saliency"):
            with torch.enable_grad():
                self.model(batch[0]).sum().backward()
        return {"loss": self.reference(batch[0]).mean()}


class AveragesLate(Calm):
    def build_callbacks(self):
        trial = self

        class Average(PyTorchCallback):
            weights = None

            def on_training_epoch_end(self, epoch_idx):
                now = [parameter.detach() for parameter in trial.model.parameters()]
                self.weights = [(old + new) / 2 for old, new in zip(self.weights or now, now, strict=True)]

            def state_dict(self):
                return {"weights": self.weights}

            def load_state_dict(self, state_dict):
                self.weights = state_dict["weights"]

        return {"average": Average()}


class Recomputes(Calm):
    def after_optimizer(self):
        self.model[2].requires_grad_(False)

    def step(self, batch, batch_idx):
        self.model[2].requires_grad_(batch_idx > 2)
        return super().step(batch, batch_idx)

    def predict(self, inputs):
        return self.model[3:](checkpoint(self.model[1:3], self.model[0](inputs), use_reentrant=True))


class Thaws(Calm):
    def after_optimizer(self):
        self.model[0].requires_grad_(False)

    def step(self, batch, batch_idx):
        if batch_idx == 3:
            self.model[0].requires_grad_(True)
            self.model[2].requires_grad_(False)
        return super().step(batch, batch_idx)


class OptimizerFirst(Calm):
    def __init__(self, context):
        self.context, self.hparams, self.plan = context, context.get_hparams(), {}
        model = self.build_model()
        self.optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05, initial_accumulator_value=0.1)
        schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.5)
        self.model = context.wrap_model(model)
        context.wrap_optimizer(self.optimizer)
        context.wrap_lr_scheduler(schedule, LRScheduler.StepMode.STEP_EVERY_BATCH)


class Adversarial(Calm):
    def after_optimizer(self):
        self.critic = self.context.wrap_model(nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1)))
        self.critics_optimizer = self.context.wrap_optimizer(torch.optim.SGD(self.critic.parameters(), 0.05, 0.9))

    def step(self, batch, batch_idx):
        self.critic.requires_grad_(False)
        loss = self.critic(self.model(batch[0])).mean()
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        self.critic.requires_grad_(True)
        self.context.backward((self.critic(batch[1]) - self.critic(self.model(batch[0]).detach())).mean())
        self.context.step_optimizer(self.critics_optimizer)
        return loss


class Tied(Calm):
    def build_model(self):
        model = super().build_model().insert(4, nn.Linear(5, 5))
        model[4].weight = model[2].weight
        return model


class Experts(Calm):
    """Which layer gets a gradient depends on the records, and so differs between the ranks."""

    def build_model(self):
        return nn.ModuleList(nn.Linear(3, 1) for _ in range(5))

    def predict(self, inputs):
        return torch.stack([self.model[round(row[0].item() * 10) % 4](row) for row in inputs])


class Sparse(Calm):
    def build_model(self):
        return nn.Embedding(24, 1, sparse=True)

    def loss(self, batch, batch_idx):
        return nn.functional.mse_loss(self.model(batch[2]), batch[1])


class Compiled(Calm):
    def build_model(self):
        return torch.compile(super().build_model(), backend="aot_eager")


class OwnZero(Calm):
    def build_optimizer(self):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(self.model.parameters(), torch.optim.SGD, lr=0.05, momentum=0.9)


class OwnShards(Calm):
    def build_model(self):
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        model = super().build_model()
        policy = MixedPrecisionPolicy(*([torch.bfloat16, torch.float32] if self.hparams.get("bf16") else []))
        fully_shard(model[2], mp_policy=policy, reshard_after_forward=False)
        return fully_shard(model, mp_policy=policy)


class Plateau(Calm):
    """Its closing validation changes the optimizer."""

    def build_callbacks(self):
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(self.optimizer, patience=0, threshold=1, factor=0.5)
        self.context.wrap_lr_scheduler(schedule, LRScheduler.StepMode.MANUAL_STEP)
        callback = PyTorchCallback()
        callback.on_validation_end = lambda metrics: schedule.step(metrics["loss"])
        return {"plateau": callback}


class Drifts(Calm):
    def step(self, batch, batch_idx):
        self.optimizer.param_groups[0]["lr"] = 0.05 + rank() / 100
        return super().step(batch, batch_idx)


class Measures(Calm):
    def after_optimizer(self):
        self.seen = self.context.wrap_reducer(lambda values: values, "seen", for_training=False)

    def step(self, batch, batch_idx):
        return {"loss": super().step(batch, batch_idx)["loss"], "rank": rank(), "unsendable": threading.Lock()}

    def evaluate_batch(self, batch):
        self.seen.update(batch[2].tolist())
        for _ in range(batch[2][0] % 3):  # as generating text does
            self.model(batch[0])
        return {"loss": self.loss(batch, None), "records": len(batch[2])}

    def evaluation_reducer(self):
        return {"loss": Reducer.AVG, "records": Reducer.SUM}


class EvaluatesWhole(Calm):
    evaluate_batch = Noisy.__mro__[1].evaluate_batch

    def evaluate_full_dataset(self, data_loader):
        note("evaluated")
        return {"loss": sum(self.loss(self.context.to_device(batch), None) for batch in data_loader)}


class Talks(Calm):
    def after_optimizer(self):
        ranks = self.context.distributed
        note("place", ranks.rank, ranks.size, ranks.local_rank, ranks.local_size, ranks.cross_rank, ranks.cross_size)
        note("heard", ranks.gather(rank()), ranks.allgather({rank()} == {1}), ranks.broadcast_local(f"from {rank()}"))
        listening = [c.laddr.ip for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN]
        note("listens", sorted(set(listening)))
        print("first half,", end=" ", flush=True)
        ranks.allgather(None)
        print(f"second half of {rank()}")


class CountsTraffic(Calm):
    def step(self, batch, batch_idx):
        with torch.profiler.profile(record_shapes=True) as profile:
            metrics = super().step(batch, batch_idx)
        # Gloo makes FSDP's reduce-scatter of an all-reduce.
        sent = [event.input_dtypes[0] for event in profile.events() if event.name == "gloo:all_reduce"]
        note("sent", sorted(set(sent) - {"int"}))
        return metrics


class HooksIntoSaves(Calm):
    def build_callbacks(self):
        trial = self

        class Hooks(PyTorchCallback):
            def on_checkpoint_save_start(self, checkpoint):
                checkpoint["ranks"] = trial.context.distributed.allgather(rank())

            def on_checkpoint_load_start(self, checkpoint):
                note("loaded", checkpoint["ranks"], list(checkpoint["models_state_dict"][0]["2.weight"].shape))

            def on_checkpoint_write_end(self, checkpoint_dir):
                note("written", sorted(path.name for path in Path(checkpoint_dir).iterdir()))

            def on_checkpoint_upload_end(self, uuid):
                note("uploaded", uuid)

        return {"hooks": Hooks()}


class WatchesStorage(Everything):
    def before_model(self):
        note("opened", OPENED)

    def build_callbacks(self):
        callback = PyTorchCallback()
        callback.on_trial_shutdown = lambda: note("opened", OPENED)
        return {"watcher": callback}


OPENED = []
sys.addaudithook(lambda event, args: event == "open" and "far-away" in str(args[0]) and OPENED.append(str(args[0])))
