"""Trials in Determined's names, which note all that can be compared. `python det_parity.py OUT CASE...` fits them."""

import hashlib
import json
import os
import sys

import torch
from determined import pytorch
from torch import nn

Mode = pytorch.LRScheduler.StepMode
CASES = {
    "plain": {},
    **{f"{mode.name}-{a}": {"mode": mode.name, "aggregation": a} for mode in Mode for a in (1, 3)},
    "every second epoch": {"mode": "STEP_EVERY_EPOCH", "frequency": 2},
    "every third batch": {"mode": "STEP_EVERY_BATCH", "frequency": 3, "aggregation": 2},
    "clipped sums": {"aggregation": 2, "clips": True, "sums": True},
    "reducers": {"reducers": True},
    "scaler": {"scaler": True, "aggregation": 2},
    "two optimizers": {"two": True, "mode": "STEP_EVERY_BATCH", "aggregation": 2},
    "whole dataset": {"whole": True},
    "validates first": {"first": True},
    "stops itself": {"stop_at": 6},
}
DROPOUT = {"dropout": 0.3, "mode": "STEP_EVERY_BATCH"}


def numbers(value):
    if isinstance(value, dict):
        return {name: numbers(item) for name, item in value.items()}
    return [numbers(item) for item in value] if isinstance(value, list) else float(value)


def digests(trial):
    tensors = [tensor for model in trial.context.models for tensor in model.state_dict().values()]
    tensors += [t for each in trial.context.optimizers for slots in each.state.values() for t in slots.values()]
    return [hashlib.sha256(tensor.numpy().tobytes()).hexdigest()[:12] for tensor in tensors]


class Witness(pytorch.PyTorchCallback):
    def __init__(self, trial):
        self.trial = trial

    def on_training_epoch_start(self, epoch_idx):
        self.trial.notes.append(["epoch_start", epoch_idx])

    def on_training_epoch_end(self, epoch_idx):
        self.trial.notes.append(["epoch_end", epoch_idx])

    def on_training_workload_end(self, avg_metrics, batch_metrics):
        own = {name: value for name, value in avg_metrics.items() if name not in ("batches", "epochs")}
        self.trial.notes.append(["workload_end", numbers(own), numbers(batch_metrics)])

    def on_validation_epoch_end(self, outputs):
        self.trial.notes.append(["validation_epoch_end", numbers(outputs)])

    def on_validation_end(self, metrics):
        self.trial.notes.append(["validation_end", numbers(metrics)])

    def on_checkpoint_save_start(self, checkpoint):
        self.trial.notes.append(["save_start", sorted(checkpoint)])

    def on_checkpoint_write_end(self, checkpoint_dir):
        self.trial.notes.append(["write_end"])

    def on_checkpoint_upload_end(self, uuid):
        self.trial.notes.append(["upload_end"])

    def on_trial_startup(self, first_batch_idx, checkpoint_uuid):
        self.trial.notes.append(["startup"])

    def on_trial_shutdown(self):
        self.trial.notes.append(["shutdown", digests(self.trial)])


for hook in ("on_training_start", "on_validation_start", "on_validation_epoch_start"):
    setattr(Witness, hook, lambda self, hook=hook: self.trial.notes.append([hook]))


class Largest(pytorch.MetricReducer):
    def __init__(self):
        self.reset()

    def reset(self):
        self.value = 0.0

    def per_slot_reduce(self):
        return self.value

    def cross_slot_reduce(self, per_slot_metrics):
        return {"largest": max(per_slot_metrics)}


class Batches(pytorch.PyTorchTrial):
    def __init__(self, context):
        torch.manual_seed(3)
        self.context, self.notes, self.case = context, [], context.get_hparams()
        case = self.case
        self.data = torch.utils.data.TensorDataset(torch.randn(27, 5), torch.randn(27, 2))
        self.scaler = None
        if case.get("scaler"):
            self.scaler = context.wrap_scaler(torch.amp.GradScaler("cpu", init_scale=2.0**126, growth_interval=2))
        layers = nn.Linear(5, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(case.get("dropout", 0))
        self.body, self.head = context.wrap_model(nn.Sequential(*layers)), context.wrap_model(nn.Linear(6, 2))
        groups = [list(self.body.parameters()), list(self.head.parameters())]
        optimizers = [torch.optim.Adam(groups[0] + ([] if case.get("two") else groups[1]), 0.05)]
        optimizers += [torch.optim.SGD(groups[1], 0.1, momentum=0.9)] if case.get("two") else []
        averages = False if case.get("sums") else None
        self.optimizers = [context.wrap_optimizer(each, average_aggregated_gradients=averages) for each in optimizers]
        if "mode" in case:
            scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizers[-1], 0.9)
            self.scheduler = context.wrap_lr_scheduler(scheduler, Mode[case["mode"]], case.get("frequency", 1))
        if case.get("reducers"):
            self.largest = context.wrap_reducer(Largest())
            self.total = context.wrap_reducer(sum, name="total", for_training=False)

    def build_callbacks(self):
        return {"witness": Witness(self)}

    def build_training_data_loader(self):
        return pytorch.DataLoader(self.data, batch_size=4)

    def build_validation_data_loader(self):
        return pytorch.DataLoader(
            self.data, batch_size=9
        )  # Determined would give a short last batch a full one's weight

    def loss(self, batch):
        loss = nn.functional.mse_loss(self.head(self.body(batch[0])), batch[1])
        if self.case.get("reducers"):
            self.largest.value = max(self.largest.value, loss.item())
            self.total.update(loss.item())
        return loss

    def train_batch(self, batch, epoch_idx, batch_idx):
        context, loss = self.context, self.loss(batch)
        rates = [optimizer.param_groups[0]["lr"] for optimizer in self.optimizers]
        self.notes.append(["batch", epoch_idx, batch_idx, context.is_epoch_start(), context.is_epoch_end(), rates])
        context.backward(self.scaler.scale(loss * 50) if self.scaler else loss)
        clip = (lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.1)) if self.case.get("clips") else None
        for optimizer in self.optimizers:
            context.step_optimizer(optimizer, clip_grads=clip, scaler=self.scaler)
        if self.scaler and batch_idx % 2:
            self.scaler.update()
            self.notes.append(["scale", self.scaler.get_scale()])
        if self.case.get("mode") == "MANUAL_STEP" and batch_idx % 6 == 5:
            self.scheduler.step()
        if batch_idx == self.case.get("stop_at"):
            context.set_stop_requested(True)
        return {"loss": loss, "rate": rates[-1]}


class ByBatch(Batches):
    def evaluate_batch(self, batch, batch_idx):
        return {"loss": self.loss(batch), "records": len(batch[0])}

    def evaluation_reducer(self):
        if not self.case.get("reducers"):
            return pytorch.Reducer.AVG
        return {"loss": pytorch.Reducer.MAX, "records": pytorch.Reducer.SUM}


class Whole(Batches):
    def evaluate_full_dataset(self, data_loader):
        return {"loss": sum(self.loss(batch).item() for batch in data_loader)}


def fit(case, **arguments):
    with pytorch.init(hparams=case, aggregation_frequency=case.get("aggregation", 1)) as context:
        trial = (Whole if case.get("whole") else ByBatch)(context)
        pytorch.Trainer(trial, context).fit(**arguments)
    return trial.notes


if __name__ == "__main__":
    if sys.argv[2] == "dropout":
        periods = {"checkpoint_period": pytorch.Batch([10]), "latest_checkpoint": os.environ.get("FROM")}
        notes = fit(DROPOUT, max_length=pytorch.Batch(24), **periods)
    else:
        periods = {"validation_period": pytorch.Batch(6), "checkpoint_period": pytorch.Batch(12)}
        periods |= {"reporting_period": pytorch.Batch([3, 4]), "max_length": pytorch.Batch(24)}
        notes = {name: fit(case, step_zero_validation="first" in case, **periods) for name, case in CASES.items()}
        by_epoch = {"validation_period": pytorch.Epoch([2]), "checkpoint_period": pytorch.Epoch(1)}
        notes["epochs"] = fit({}, max_length=pytorch.Epoch(3), checkpoint_policy="none", **by_epoch)
        notes["test mode"] = fit({}, max_length=pytorch.Epoch(3), test_mode=True)
    with open(sys.argv[1], "w") as file:  # noqa: PTH123
        json.dump(notes, file)
