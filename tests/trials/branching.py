"""Trials for forks, plateaus and evaluations."""

import copy
import functools
from pathlib import Path

import torch
from noisy import Noisy, Records

from trial_api import DataLoader, LRScheduler


class Tunable(Noisy):
    """Its rate is a hyperparameter, and falls to 0 from the batch `cool_from` to the end."""

    def build_optimizer(self):
        return torch.optim.Adam(self.model.parameters(), lr=self.hparams.get("lr", 0.01))

    def after_optimizer(self):
        end = self.context.get_experiment_config()["searcher"]["max_length"]["batches"]
        start = self.hparams.get("cool_from")

        def share(step):
            return 1 if start is None else min(1, (end - step) / (end - start))

        schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, share)
        self.context.wrap_lr_scheduler(schedule, LRScheduler.StepMode.STEP_EVERY_BATCH)

    def follow_plan(self, batches):
        if batches == self.plan.get("writes_at"):
            Path("vocabulary").write_text("kept")
        super().follow_plan(batches)

    def loss(self, batch, batch_idx):
        outside = self.plan.get("scale_in")
        return super().loss(batch, batch_idx) * (float(Path(outside).read_text()) if outside else 1)

    def build_validation_data_loader(self):
        return DataLoader(Records(self.plan.get("records", 7)), **self.loader_options())

    def build_test_data_loader(self):
        return DataLoader(Records(3), **self.loader_options())

    def evaluate_batch(self, batch):
        return super().evaluate_batch(batch) | {"index": batch[2].float().mean()}


class Scripted(Noisy):
    """Its validations give the `scores` in turn."""

    def evaluate_batch(self, batch):
        return {"loss": self.plan["scores"][self.context.current_train_batch() // 2]}


class LoadsOnFirstUse(Tunable):
    """Its validation keeps what it loads in several ways, beside state of its own."""

    labels = best = None
    is_loaded = False

    def after_optimizer(self):
        self.by_name, self.seen = {}, []

    @functools.cached_property
    def cached(self):
        return [self.plan["label"]]

    def evaluate_batch(self, batch):
        label = self.plan["label"]
        if self.labels is None:
            self.labels = torch.tensor([label])
        if not self.is_loaded:
            self.flagged, self.is_loaded = [label], True
        if "key" not in self.by_name:
            self.by_name["key"] = [label]
        if self.best is None or label < self.best:
            self.best = label
        self.seen.append(label)
        loaded = self.labels[0] + self.flagged[0] + self.by_name["key"][0] + self.cached[0]
        return {"loss": loaded / 4, "best": self.best, "first": self.seen[0]}


class Reader(torch.nn.Module):
    """Loads what it validates with, and initializes itself from whichever batch comes first."""

    labels = first = None

    def forward(self, value):
        if self.first is None:
            self.first = [value]
        return self.first[0]

    def evaluate(self, load):
        if self.labels is None:
            self.labels = [load()]
        return self.labels[0]


class LoadsInItsModelAndItsTraining(Tunable):
    table = anchor = None
    is_read = False

    def after_optimizer(self):
        self.reader, self.file = Reader(), self.context.get_hparam("source")

    def read(self):
        self.length, self.is_read = len(self.file), True

    def prepare(self):
        if self.table is None:
            self.table = [self.plan["label"]]
        if not self.is_read:
            self.read()
        if self.anchor is None:
            self.anchor = [self.context.get_hparam("decay")]

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.prepare()
        return super().train_batch(batch, epoch_idx, batch_idx)

    def evaluate_batch(self, batch):
        self.prepare()
        label = self.plan["label"]
        loaded = {"loss": self.reader.evaluate(lambda: label), "table": self.table[0], "length": self.length}
        return loaded | {"first": self.reader(label), "anchor": self.anchor[0]}


FILES = []


def count_rows(settings):
    return [settings["rows"]]


class LoadsIndirectly(Tunable):
    nested = listed = helped = anchor = None

    def after_optimizer(self):
        FILES[:] = self.plan["files"]

    def prepare(self):
        if self.nested is None:
            self.nested = [*self.plan["table"].values()]
        if self.listed is None:
            self.listed = [len(FILES[0])]
        if self.helped is None:
            self.helped = count_rows(self.plan)
        if self.anchor is None:
            self.anchor = [next(copy.deepcopy(self.model).eval().parameters()).sum().item()]

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.prepare()
        return super().train_batch(batch, epoch_idx, batch_idx)

    def evaluate_batch(self, batch):
        self.prepare()
        return {"loss": self.nested[0], "listed": self.listed[0], "helped": self.helped[0], "anchor": self.anchor[0]}


class ValidatesItsAverage(Noisy):
    def after_optimizer(self):
        self.ema = copy.deepcopy(self.model).requires_grad_(False)
        next(self.ema.parameters()).zero_()  # Its name tells what it is, and its values need not.

    def evaluate_batch(self, batch):
        pairs = zip(self.ema.parameters(), self.model.parameters(), strict=True)
        return {"loss": sum((mine - its).abs().sum() for mine, its in pairs)}
