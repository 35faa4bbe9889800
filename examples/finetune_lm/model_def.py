"""Fine-tunes a pretrained language model on a text file. Nothing here knows how many ranks there are."""

import functools
import math
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from trial_api import DataLoader, LRScheduler, PyTorchTrial, PyTorchTrialContext


class LanguageModelTrial(PyTorchTrial):
    def __init__(self, context: PyTorchTrialContext) -> None:
        self.context = context
        name = context.get_hparam("model")
        model = AutoModelForCausalLM.from_pretrained(name, use_cache=False, **context.get_hparam("model_options"))
        self.model = context.wrap_model(model)
        self.optimizer = context.wrap_optimizer(torch.optim.AdamW(self.model.parameters(), context.get_hparam("lr")))
        warm_up = torch.optim.lr_scheduler.LinearLR(self.optimizer, 0.1, total_iters=context.get_hparam("warm_up"))
        context.wrap_lr_scheduler(warm_up, LRScheduler.StepMode.STEP_EVERY_OPTIMIZER_STEP)
        self.perplexity = context.wrap_reducer(perplexity, "perplexity", for_training=False)

        data, length = context.get_data_config(), context.get_hparam("sequence_length")
        text = Path(data["text"]).read_text(encoding="utf-8")
        tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False)["input_ids"])
        sequences = tokens[: len(tokens) // length * length].view(-1, length)
        self.training, self.held_out = sequences[: -data["held_out"]], sequences[-data["held_out"] :]

    def build_training_data_loader(self) -> DataLoader[torch.Tensor]:
        return DataLoader(self.training, self.context.get_per_slot_batch_size(), shuffle=True, drop_last=True)

    def build_validation_data_loader(self) -> DataLoader[torch.Tensor]:
        return DataLoader(self.held_out, self.context.get_per_slot_batch_size())

    def train_batch(self, batch: torch.Tensor, epoch_idx: int, batch_idx: int) -> torch.Tensor:
        loss: torch.Tensor = self.model(input_ids=batch, labels=batch).loss
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer, functools.partial(torch.nn.utils.clip_grad_norm_, max_norm=1.0))
        return loss

    def evaluate_batch(self, batch: torch.Tensor, batch_idx: int) -> dict[str, torch.Tensor]:
        loss = self.model(input_ids=batch, labels=batch).loss
        self.perplexity.update((loss.item(), len(batch)))
        return {"loss": loss}


def perplexity(batches: list[tuple[float, int]]) -> float:
    return math.exp(sum(loss * size for loss, size in batches) / sum(size for _, size in batches))
