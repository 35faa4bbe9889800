"""The tiny model under another trainer, taking turns with the bare loop: `python -m programs.trainers NAME`."""

import importlib
import json
import sys
from typing import Any

from torch import nn

from programs import bare


def ignite(turns: bare.Turns) -> None:
    engine: Any = importlib.import_module("ignite.engine")
    trainer = engine.create_supervised_trainer(*bare.tiny_model(), nn.functional.cross_entropy)
    trainer.add_event_handler(engine.Events.EPOCH_COMPLETED, lambda: turns.take())
    trainer.run(bare.tiny_loader(), max_epochs=bare.TURNS // 2)


def lightning(turns: bare.Turns) -> None:
    library: Any = importlib.import_module("lightning.pytorch")
    model, optimizer = bare.tiny_model()

    class Module(library.LightningModule):  # type: ignore[misc]
        def training_step(self, batch: Any) -> Any:
            self.log("loss", loss := nn.functional.cross_entropy(self.model(batch[0]), batch[1]))
            return loss

        def configure_optimizers(self) -> Any:
            return optimizer

        def on_train_epoch_end(self) -> None:
            turns.take()

    (module := Module()).model = model
    quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "logger": False}
    library.Trainer(max_epochs=bare.TURNS // 4, **quiet).fit(module, bare.tiny_loader())


def determined(turns: bare.Turns) -> None:
    pytorch: Any = importlib.import_module("determined.pytorch")

    class Timer(pytorch.PyTorchCallback):  # type: ignore[misc]
        def on_training_epoch_end(self, epoch_idx: int) -> None:
            turns.take()

    class Trial(pytorch.PyTorchTrial):  # type: ignore[misc]
        def __init__(self, context: Any) -> None:
            self.context, (model, optimizer) = context, bare.tiny_model()
            self.model, self.optimizer = context.wrap_model(model), context.wrap_optimizer(optimizer)

        def build_callbacks(self) -> Any:
            return {"timer": Timer()}

        def build_training_data_loader(self) -> Any:
            return bare.tiny_loader(pytorch.DataLoader)

        build_validation_data_loader = build_training_data_loader

        def train_batch(self, batch: Any, epoch_idx: int, batch_idx: int) -> Any:
            self.context.backward(loss := nn.functional.cross_entropy(self.model(batch[0]), batch[1]))
            self.context.step_optimizer(self.optimizer)
            return {"loss": loss}

        def evaluate_batch(self, batch: Any) -> Any:
            return {"loss": 0.0}

    with pytorch.init(enable_tensorboard_logging=False) as context:
        pytorch.Trainer(Trial(context), context).fit(max_length=pytorch.Epoch(bare.TURNS // 2))


if __name__ == "__main__":
    {"Ignite": ignite, "Lightning": lightning, "Determined": determined}[sys.argv[1]](taken := bare.Turns())
    print(json.dumps(taken.times))
