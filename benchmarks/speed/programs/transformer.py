"""A small transformer on several ranks, taking turns with the same model under plain DDP or plain FSDP2."""

from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

from programs import bare, tiny
from trial_api import PyTorchCallback, PyTorchTrialContext

EPOCH, LAYERS, WIDTH, SEQUENCES, LENGTH = 20, 6, 128, 2, 16


def _model() -> nn.Sequential:
    return nn.Sequential(*(nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True) for _ in range(LAYERS)))


def _loader(ranks: int) -> DataLoader[Any]:
    return DataLoader(TensorDataset(torch.randn(EPOCH * SEQUENCES * ranks, LENGTH, WIDTH)), batch_size=SEQUENCES)


class _PlainLoop(bare.BareLoop):
    def __init__(self, backend: str) -> None:
        self.model = layers = _model()
        if backend == "fsdp":
            for module in (*layers, layers):
                fully_shard(module)
        else:
            self.model = DistributedDataParallel(layers)
        self.optimizer, self.loader = torch.optim.AdamW(self.model.parameters()), _loader(1)

    def loss_of(self, batch: Any) -> torch.Tensor:
        return nn.functional.mse_loss(self.model(batch[0]), batch[0])


class Transformer(tiny.Tiny):
    def __init__(self, context: PyTorchTrialContext) -> None:
        self.context, self.model = context, context.wrap_model(_model())
        self.optimizer = context.wrap_optimizer(torch.optim.AdamW(self.model.parameters()))

    def build_training_data_loader(self) -> Any:
        return _loader(self.context.distributed.size)

    def build_callbacks(self) -> dict[str, PyTorchCallback]:
        return tiny.taking_turns(bare.Turns(_PlainLoop(self.context.get_experiment_config()["runtime"]["backend"])))

    def train_batch(self, batch: Any, epoch_idx: int, batch_idx: int) -> Any:
        loss = nn.functional.mse_loss(self.model(batch[0]), batch[0])
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss}
