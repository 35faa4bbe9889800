"""A script for the Trainer of transformers that knows nothing of the harness. An epoch has 3 steps."""

import gc
import weakref
from pathlib import Path

import torch
import transformers
from script_parts import RATE, Points, Stream, ValidationPoints, during_step, end_with, has, network, workers


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.calls = network(), 0
        self.tied = None if has("saves") else self.net[0]  # Older releases cannot save that by themselves.

    def forward(self, x, labels):
        if has("too large") and self.training and len(x) > 3:
            raise RuntimeError("CUDA out of memory.")
        self.calls += 1
        return {"loss": (self.net(x).float() - labels).pow(2).mean() * (1 + 1 / self.calls)}


class Interruptions(transformers.TrainerCallback):
    steps = 0

    def on_step_end(self, args, state, control, **_):
        self.steps += 1
        during_step(self.steps + 9 * (args.output_dir == "second"))


class Curriculum(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        self.losses = []

    def on_epoch_begin(self, args, state, control, optimizer, **_):
        optimizer.param_groups[0]["eps"] *= 2
        training.noise = 0.1 * torch.rand(()).item()

    def on_log(self, args, state, control, logs, **_):
        self.losses.append(logs.get("loss"))


class Smoothing(transformers.Trainer):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.running_loss = 1.0

    def compute_loss(self, model, inputs, return_outputs=False, **_):
        outputs = model(**inputs)
        self.running_loss = 0.9 * self.running_loss + 0.1 * outputs["loss"].item()
        return (outputs["loss"], outputs) if return_outputs else outputs["loss"] / self.running_loss


def tokens(count):
    return [{"input_ids": each, "labels": each} for each in torch.randint(32, (count, 8))]


model, training, validation = Model(), Stream(20) if has("stream") else Points(20), ValidationPoints(8)
settings = {"eval_strategy": "epoch", "save_strategy": "no", "num_train_epochs": 3, "logging_steps": 2}
callbacks = [Interruptions(), curriculum := Curriculum()]
if has("stream"):
    settings |= {"max_steps": 9, "eval_strategy": "steps", "eval_steps": 4}
if has("saves"):
    settings |= {
        "eval_strategy": "steps",
        "eval_steps": 1,
        "save_strategy": "steps",
        "save_steps": 1,
        "eval_on_start": True,
    }
    settings |= {"save_total_limit": 2, "load_best_model_at_end": True, "metric_for_best_model": "loss"}
    callbacks.append(transformers.EarlyStoppingCallback(early_stopping_patience=6, early_stopping_threshold=9))
if has("lora"):
    import peft

    config = transformers.GPT2Config(
        vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = peft.get_peft_model(
        transformers.GPT2LMHeadModel(config), peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
    )
    model.base_model.model.transformer.ln_f.weight.requires_grad_()  # The adapter's file lacks it.
    training, validation = tokens(20), tokens(4)
    callbacks.remove(curriculum)


def train(output):
    args = transformers.TrainingArguments(
        output,
        learning_rate=RATE,
        per_device_train_batch_size=2 if has("stream") else 4,
        gradient_accumulation_steps=2,
        bf16=has("bf16"),
        auto_find_batch_size=has("too large"),
        use_cpu=True,
        disable_tqdm=True,
        hub_token="hf_a_token_that_must_not_be_saved",
        **{f"dataloader_{name}": value for name, value in workers().items()},
        **settings,
    )
    trainer = (Smoothing if has("subclass") else transformers.Trainer)(
        model, args, train_dataset=training, eval_dataset=validation, callbacks=callbacks
    )
    return trainer, trainer.train(resume_from_checkpoint=has("saves"))


trainer, output = train("out")
if has("twice"):
    freed = weakref.ref(trainer)
    between = trainer.evaluate()["eval_loss"]
    callbacks[0] = Interruptions()
    trainer, output = train("second")
    gc.collect()
    assert freed() is None
end_with(
    model,
    steps=output.global_step,
    loss=output.training_loss,
    between=between if has("twice") else None,
    logs=[
        {name: value for name, value in log.items() if "time" not in name and "second" not in name}
        for log in trainer.state.log_history
    ],
    losses=getattr(curriculum, "losses", None),
    evaluation=trainer.evaluate()["eval_loss"],
    saved=sorted(each.name for each in Path("out").iterdir()),
)
