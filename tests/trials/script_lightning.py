"""A script for Lightning that knows nothing of the harness. An epoch has 5 batches, and 3 steps."""

from pathlib import Path

import lightning
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, LearningRateFinder, ModelCheckpoint, StochasticWeightAveraging
from script_parts import RATE, Points, Stream, ValidationPoints, during_step, end_with, has, network, workers
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.error, self.losses, self.steps = network(), torchmetrics.MeanAbsoluteError(), [], 0
        self.lr = RATE
        self.automatic_optimization = not has("manual")

    def on_train_epoch_start(self):
        self.trainer.optimizers[0].param_groups[0]["eps"] *= 2
        training.noise = 0.1 * torch.rand(()).item()

    def training_step(self, batch, index):
        batch = (
            batch["first"] | {"x": batch["first"]["x"] + batch["second"]["x"].mean()} if has("two loaders") else batch
        )
        predictions = self.net(batch["x"]).float()
        loss = (predictions - batch["labels"]).pow(2).mean()
        self.error(predictions, batch["labels"])
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        self.log("error", self.error, on_step=False, on_epoch=True)
        self.losses.append(loss.detach())
        if has("manual"):
            self.manual_backward(loss)
            if index % 2:
                self.optimizers().step()
                self.optimizers().zero_grad()
        return loss

    def on_train_batch_end(self, outputs, batch, index):
        if has("manual") or index % 2 or self.trainer.is_last_batch:
            self.steps += 1
            during_step(self.steps)

    def on_train_epoch_end(self):
        self.log("worst", torch.stack(self.losses).max(), sync_dist=True)
        self.losses.clear()

    def validation_step(self, batch, index):
        self.log("eval_loss", (self.net(batch["x"]).float() - batch["labels"]).pow(2).mean(), sync_dist=True)

    test_step = validation_step

    def test_dataloader(self):
        return DataLoader(training, 4)

    def train_dataloader(self):
        if has("reloads"):
            training.noise = 0.01 * self.current_epoch
            return DataLoader(torch.utils.data.Subset(training, torch.randperm(20).tolist()), 4, shuffle=True)
        loader = (
            DataLoader(training, 2, **workers())
            if has("stream")
            else DataLoader(training, 4, shuffle=True, **workers())
        )
        return {"first": loader, "second": DataLoader(other, 4, shuffle=True)} if has("two loaders") else loader

    def configure_optimizers(self):
        self.optimizer = torch.optim.Adam(self.parameters(), RATE)
        if has("averages") or has("finds a rate"):
            return self.optimizer
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(self.optimizer, patience=0, threshold=0.9, factor=0.5)
        decay = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        return [self.optimizer], [
            {"scheduler": plateau, "monitor": "eval_loss"},
            {"scheduler": decay, "interval": "step"},
        ]


ranks = 2 if has("two ranks") else 3 if has("three ranks") else 1
training, other = Stream(20) if has("stream") else Points(20 * ranks), Points(8)
validation = DataLoader(ValidationPoints(8 * ranks), 4, **workers())
checkpoints = ModelCheckpoint(monitor="eval_loss", save_top_k=2, save_last=True)


def fit(**settings):
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        accumulate_grad_batches=1 if has("manual") else 2,
        precision="bf16-mixed" if has("bf16") else 32,
        val_check_interval=3 if has("mid-epoch") else 1.0,
        reload_dataloaders_every_n_epochs=2 * has("reloads"),
        log_every_n_steps=2,
        enable_model_summary=False,
        enable_progress_bar=has("bar"),
        **settings,
    )
    trainer.fit(model, val_dataloaders=validation, ckpt_path="last" if has("stops early") else None)
    return trainer


model = Model()
length = {"max_steps": 8} if has("max_steps") else {"max_epochs": 9 if has("stops early") else 3}
stopping = [EarlyStopping("eval_loss", min_delta=9, patience=2)] if has("stops early") else []
averaging = [StochasticWeightAveraging(0.05, swa_epoch_start=2, annealing_epochs=3)] if has("averages") else []
if has("no batch norm"):  # With one, averaging ends in a further epoch, which validates the average.
    model.net[1] = torch.nn.Identity()
finding = [LearningRateFinder(num_training_steps=3, update_attr=False)] if has("finds a rate") else []
trainer = fit(callbacks=[checkpoints, *stopping, *averaging, *finding], **length)
if has("twice"):
    trainer = fit(max_epochs=1)
end_with(
    model,
    steps=trainer.global_step,
    best=Path(checkpoints.best_model_path).name,
    saved=sorted(each.name for each in Path(checkpoints.dirpath).iterdir()),
    metrics={name: value.item() for name, value in trainer.callback_metrics.items()},
    test=trainer.test(model, validation, verbose=False),
)
