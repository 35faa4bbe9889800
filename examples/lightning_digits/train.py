"""Classifies scikit-learn's handwritten digits with Lightning. It imports nothing of ours."""

import argparse

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, random_split

Batch = tuple[torch.Tensor, torch.Tensor]


class Classifier(lightning.LightningModule):
    def __init__(self, lr: float, width: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Dropout(0.2), nn.Linear(width, 10))

    def training_step(self, batch: Batch, batch_idx: int) -> torch.Tensor:
        images, labels = batch
        loss = F.cross_entropy(self.layers(images + 0.1 * torch.randn_like(images)), labels)
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        images, labels = batch
        logits = self.layers(images)
        self.log("val_loss", F.cross_entropy(logits, labels))
        self.log("accuracy", (logits.argmax(1) == labels).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--epochs", type=int, default=27)
    options = parser.parse_args()

    lightning.seed_everything(0)
    digits = load_digits()
    everything = TensorDataset(torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target))
    training, held_out = random_split(everything, [0.8, 0.2])
    trainer = lightning.Trainer(max_epochs=options.epochs, devices=1, enable_progress_bar=False, log_every_n_steps=15)
    trainer.fit(
        Classifier(options.lr, options.width), DataLoader(training, 32, shuffle=True), DataLoader(held_out, 128)
    )
    trainer.save_checkpoint("final.ckpt")
