"""Notes the rate of each epoch under a schedule that follows the script's length: `script_schedule.py KIND EPOCHS`."""

import sys
from pathlib import Path

import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import harness

kind, epochs = sys.argv[1], int(sys.argv[2])
model, loader = torch.nn.Linear(1, 1), DataLoader(torch.ones(2, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
if kind == "function":
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda epoch: 1 - epoch / epochs)
elif kind == "nested":
    first, second = lr_scheduler.ConstantLR(optimizer, 1.0), lr_scheduler.CosineAnnealingLR(optimizer, epochs - 1)
    scheduler = lr_scheduler.SequentialLR(optimizer, [first, second], [1])
else:
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, epochs)


def loss_of(batch, epoch):
    with Path("rates").open("a") as rates:
        print(epoch, optimizer.param_groups[0]["lr"], file=rates)
    return model(batch).sum()


if kind == "Lightning":
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return loss_of(batch, self.current_epoch)

        def configure_optimizers(self):
            return [optimizer], [scheduler]

    lightning.Trainer(accelerator="cpu", max_epochs=epochs, logger=False).fit(Module(), loader)
else:
    loop = harness.Loop(model, optimizer, None if kind == "unnamed" else scheduler)
    for epoch in loop.epochs(epochs):
        for batch in loop.batches(loader):
            loss_of(batch, epoch).backward()
            optimizer.step()
        scheduler.step()
