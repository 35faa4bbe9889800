"""A script that trains a small transformer in rounds, each once attached and once as if outside an experiment."""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import lightning
import torch
import transformers
from torch.utils.data import DataLoader

import harness

# The script's objects are looked over at the steps that are powers of 2, which a long training does not feel.
ROUNDS, STEPS, WARM_UP, BATCH = 24, 63, 32, 8
config = transformers.GPT2Config(vocab_size=256, n_positions=32, n_embd=128, n_layer=2, n_head=4, use_cache=False)
model = transformers.GPT2LMHeadModel(config)
records: Any = [{"input_ids": each, "labels": each} for each in torch.randint(256, (STEPS * BATCH, 32))]
step_times: list[float] = []
model.register_forward_pre_hook(lambda *_: step_times.append(time.perf_counter()))


class Module(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: Any) -> Any:
        self.log("loss", loss := self.model(**batch).loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def under_the_trainer() -> None:
    settings = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "logging_steps": 10}
    arguments = transformers.TrainingArguments("out", per_device_train_batch_size=BATCH, num_train_epochs=1, **settings)
    transformers.Trainer(model, arguments, train_dataset=records).train()


def under_lightning() -> None:
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, log_every_n_steps=10, **quiet)
    trainer.fit(Module(), DataLoader(records, BATCH, shuffle=True))


def in_a_plain_loop() -> None:
    optimizer, loader = torch.optim.AdamW(model.parameters()), DataLoader(records, BATCH, shuffle=True)
    if "HARNESS_ATTEMPT" not in os.environ:
        for batch in loader:
            step(optimizer, batch)
        return
    loop = harness.Loop(model, optimizer)
    for _ in loop.epochs(1):
        for index, batch in enumerate(loop.batches(loader), start=1):
            loss = step(optimizer, batch)
            if index % 10 == 0:
                harness.report(group="training", loss=loss)


def step(optimizer: torch.optim.Optimizer, batch: Any) -> torch.Tensor:
    optimizer.zero_grad()
    loss: torch.Tensor = model(**batch).loss
    loss.backward()
    optimizer.step()
    return loss


def seconds_per_step(train: Callable[[], None], is_attached: bool) -> float:
    step_times.clear()
    with mock.patch.dict(os.environ):
        if not is_attached:
            del os.environ["HARNESS_ATTEMPT"]
        train()
    return (step_times[-1] - step_times[WARM_UP]) / (len(step_times) - 1 - WARM_UP)


if __name__ == "__main__":
    train = {"transformers": under_the_trainer, "Lightning": under_lightning, "Loop": in_a_plain_loop}[sys.argv[1]]
    turns = []
    for number in range(ROUNDS):
        order = (True, False) if number % 2 else (False, True)
        seconds = {is_attached: seconds_per_step(train, is_attached) for is_attached in order}
        turns.append([seconds[True], seconds[False]])
    Path("notes.jsonl").write_text(json.dumps(["turns", turns]))
