"""A Trainer script in Determined's names. It pauses, or dies, at the batches that `data` lists."""

import os
import signal
import sys
from pathlib import Path

import determined as det
import torch
from determined import pytorch
from torch import nn


class Records(torch.utils.data.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        import determined  # in a loader worker

        assert "compat" in determined.__file__
        return torch.full([3], index / 20) + torch.rand(3)


class Net(pytorch.PyTorchTrial):
    def __init__(self, context, width=4):
        self.context, self.faults = context, context.get_data_config()
        if context.get_hparams().get("is_invalid"):
            raise det.InvalidHP("too wide")
        self.model = context.wrap_model(nn.Sequential(nn.Linear(3, width), nn.Dropout(0.3), nn.Linear(width, 1)))
        self.optimizer = context.wrap_optimizer(torch.optim.Adam(self.model.parameters(), 0.01))
        if context.distributed.size > 1 and context.get_experiment_config()["entrypoint"].endswith(":Net"):
            self.inner = self.model.module

    def build_training_data_loader(self):
        spawned = {"num_workers": 1, "multiprocessing_context": "spawn"} if self.faults.get("spawns") else {}
        return pytorch.DataLoader(Records(), batch_size=2, shuffle=True, **spawned)

    def build_validation_data_loader(self):
        return pytorch.DataLoader(torch.ones(4, 3), batch_size=2)

    def train_batch(self, batch, epoch_idx, batch_idx):
        mark, is_last = Path(f"met-{batch_idx}"), self.context.distributed.rank == self.context.distributed.size - 1
        if is_last and batch_idx in self.faults.get("pause_at", ()) and not mark.exists():
            mark.touch()
            os.killpg(0, signal.SIGTERM) if self.faults.get("signals_all") else os.kill(os.getpid(), signal.SIGTERM)
        if is_last and batch_idx in self.faults.get("raise_at", ()) and not mark.exists():
            mark.touch()
            raise ArithmeticError("the data is sour")
        loss = self.model(batch).square().mean()
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return loss

    def evaluate_batch(self, batch):
        return {"loss": self.model(batch).square().mean()}


if __name__ == "__main__":
    info = det.get_cluster_info()
    length = pytorch.Batch(int(sys.argv[1])) if sys.argv[1:] else None
    with pytorch.init() as train_context:
        trainer = pytorch.Trainer(Net(train_context, width=4), train_context)
        trainer.fit(max_length=length, latest_checkpoint=info and info.latest_checkpoint)
    with Path("after-fit").open("a") as file:
        file.write("x")
