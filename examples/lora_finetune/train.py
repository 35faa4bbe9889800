"""Fine-tunes a pretrained language model with LoRA, under the Trainer of transformers. It imports nothing of ours."""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--text", type=Path, default=Path("alice.txt"))
parser.add_argument("--lr", type=float, default=2e-3)
parser.add_argument("--rank", type=int, default=8)
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
parser.add_argument("--cool-down", type=int, help="the last steps, in which the rate falls to 0; by default all")
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()
cool_down = options.steps if options.cool_down is None else options.cool_down

set_seed(options.seed)
tokenizer = AutoTokenizer.from_pretrained(options.model)
tokens = torch.tensor(tokenizer(options.text.read_text(encoding="utf-8"), verbose=False)["input_ids"])
whole = tokens[: len(tokens) // options.length * options.length].view(-1, options.length)
sequences = [{"input_ids": each, "labels": each} for each in whole]

adapter = LoraConfig(task_type="CAUSAL_LM", r=options.rank, lora_alpha=16, lora_dropout=0.1, fan_in_fan_out=True)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(options.model, use_cache=False), adapter)
arguments = TrainingArguments(
    "output",
    max_steps=options.steps,
    learning_rate=options.lr,
    lr_scheduler_type="warmup_stable_decay",
    lr_scheduler_kwargs={"num_decay_steps": cool_down, "decay_type": "linear"},
    per_device_train_batch_size=4,
    eval_strategy="steps",
    eval_steps=max(options.steps // 3, 1),
    logging_steps=max(options.steps // 6, 1),
    save_strategy="no",
    disable_tqdm=True,
    dataloader_pin_memory=torch.cuda.is_available(),
)
trainer = Trainer(model, arguments, train_dataset=sequences[:-16], eval_dataset=sequences[-16:])
trainer.train()
trainer.save_model("adapter")
