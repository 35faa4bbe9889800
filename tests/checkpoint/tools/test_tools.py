import json
import shutil
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint

from harness.checkpoint.restore.find_latest import locate
from harness.checkpoint.restore.opening import open_checkpoint
from harness.checkpoint.tools.difference import differences
from harness.checkpoint.tools.export import export
from harness.checkpoint.tools.inspection import inspect
from tests.support.foreign_samples import NAMES, assert_restored, expected, hparams_for, sample, weights
from tests.support.lab import TRIALS, resume_from


def opened(path):
    return open_checkpoint(locate(path)[0])


def checksums(saved):
    return {part["name"]: part["checksum"] for part in inspect(saved)["parts"]}


@pytest.mark.oldest_torch
@pytest.mark.parametrize("name", NAMES)
def test_every_layout_exports_to_every_format(tmp_path, name, monkeypatch):
    monkeypatch.syspath_prepend(TRIALS)
    from samples import digest

    saved = opened(sample(name))
    assert inspect(saved)["batches"] == expected(name)["steps_completed"]
    for format_name in ("torch", "determined", "safetensors"):
        export(saved, tmp_path / format_name, format_name, trust_pickle=False)
    for format_name in ("torch", "determined"):
        assert list(differences(saved, opened(tmp_path / format_name))) == []
        assert checksums(opened(tmp_path / format_name)) == checksums(saved)
    assert torch.load(tmp_path / "torch", weights_only=True)["batches"] == expected(name)["steps_completed"]
    merged = safetensors.torch.load_file(tmp_path / "safetensors")
    assert sorted(map(digest, merged.values())) == sorted(sha for model in weights(name) for sha in model.values())
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["determined", "safetensors", "torch"]


@pytest.mark.parametrize("format_name", ["torch", "determined"])
@pytest.mark.parametrize("name", ["accelerate-fsdp2-sharded2", "det-0.38.1-two-models", "det-0.13.8-apex-gpu"])
def test_an_export_resumes_like_its_source(lab, name, format_name):
    export(opened(sample(name)), lab.folder / "out", format_name, trust_pickle=False)
    result = lab.run("samples:Sample", 18, hparams_for(name), start=resume_from(lab.folder / "out"))
    assert_restored(name, *result.journal("start"), result.journal("batch"))


@pytest.mark.oldest_torch
@pytest.mark.parametrize("format_name", ["torch", "determined", "safetensors"])
def test_an_export_puts_the_trained_model_before_its_average(tmp_path, format_name):
    torch.save({"ema": {"w": torch.zeros(1)}, "model": {"w": torch.ones(1)}}, tmp_path / "in")
    export(opened(tmp_path / "in"), tmp_path / "out", format_name, trust_pickle=False)
    assert opened(tmp_path / "out").parts["models/0"]["w"].read().item() == 1
    assert list(differences(opened(tmp_path / "in"), opened(tmp_path / "out"), ["models/0"])) == []


@pytest.mark.oldest_torch
def test_diff_says_what_differs_and_by_how_much(tmp_path):
    nan = float("nan")
    first = {"a": torch.tensor([1.0, 2.0, nan]), "b": torch.ones(2), "same": torch.tensor([nan]), "gone": torch.ones(1)}
    second = {"a": torch.tensor([1.5, 2.0, nan]), "b": torch.ones(3), "same": torch.tensor([nan])}
    torch.save({"model": first, "scheduler": {"last_epoch": 2}, "step": 2}, tmp_path / "first")
    wrapped = {f"module.{name}": value for name, value in second.items()}
    torch.save({"net": wrapped, "lr": {"last_epoch": 5}, "step": 5}, tmp_path / "second")
    found = differences(opened(tmp_path / "first"), opened(tmp_path / "second"))
    assert [(d["name"], d["kind"], d["max_difference"], d["elements"]) for d in found] == [
        ("models/0/a", "values", 0.5, 1),
        ("models/0/b", "shape or dtype", None, None),
        ("models/0/gone", "only in a", None, None),
        ("lr_schedulers/0/last_epoch", "setting", 3, None),
        ("batches", "setting", 3, None),
    ]


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        (lambda value: {"step": value}, "counters/step"),
        (lambda value: {"pytorch-lightning_version": "2", "hyper_parameters": {"lr": value}}, "hyperparameters/lr"),
    ],
)
def test_diff_compares_settings_that_are_no_state(tmp_path, settings, name):
    optimizer = {"state": {0: {"step": 10}}, "param_groups": [{"params": [0]}]}
    for value in (3, 600):
        state = {"state_dict": {"w": torch.ones(1)}, "optimizer": optimizer}
        torch.save(state | settings(value), tmp_path / str(value))
    assert [found["name"] for found in differences(opened(tmp_path / "3"), opened(tmp_path / "600"))] == [name]


MEASURE_EXPORT = """
import sys
from pathlib import Path
from harness.checkpoint.restore.opening import open_checkpoint
from harness.checkpoint.tools.export import export

def kilobytes(field):
    return int(Path("/proc/self/status").read_text().split(field)[1].split()[0])

saved = open_checkpoint(Path(sys.argv[1]))
before = kilobytes("VmRSS:")
export(saved, Path(sys.argv[2]), "safetensors", False)
print((kilobytes("VmHWM:") - before) * 1024)
"""


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("layout", ["torch", "safetensors", "distributed"])
def test_a_safetensors_export_streams(tmp_path, layout):
    largest, count = 40 << 20, 8
    state = {f"w{index}": torch.ones(largest // 4) for index in range(count)}
    savers = {"torch": torch.save, "safetensors": safetensors.torch.save_file}
    savers.get(layout, lambda state, path: torch.distributed.checkpoint.save(state, checkpoint_id=path))(
        state, tmp_path / "in"
    )
    peak = subprocess.check_output([sys.executable, "-c", MEASURE_EXPORT, tmp_path / "in", tmp_path / "out"])
    assert int(peak) <= largest + largest * count // 10


@pytest.mark.slow
def test_the_commands(harness, lab):
    ours = lab.run("stepping:WithState").final
    found = harness.json("checkpoint", "inspect", ours)
    assert (found["layout"], found["batches"]) == ("trial-harness", 12)
    assert {"models/0", "objects/replay", "rng"} <= {part["name"] for part in found["parts"]}
    assert "batch 12 (trainer_state.json: global_step)" in harness(
        "checkpoint", "inspect", sample("fsdp-2023-pytorch_model_0")
    )

    harness("checkpoint", "export", ours, "out.safetensors")
    assert "already exists" in harness("checkpoint", "export", ours, "out.safetensors", expect=2)
    assert "never modified" in harness("checkpoint", "export", ours, ours / "out.pt", expect=2)
    assert harness.json("checkpoint", "diff", ours, "out.safetensors", "--part", "models")["identical"]
    assert "models/0/0.weight" in harness("checkpoint", "diff", ours, lab.run(batches=3).final, expect=1)

    copy = shutil.copytree(ours, harness.folder / "copy")
    assert harness.json("checkpoint", "verify", copy)["intact"]
    with (copy / "rank-0.safetensors").open("r+b") as file:
        file.seek(-1, 2)
        file.write(b"\x55")
    assert "rank-0.safetensors does not match its checksum" in harness("checkpoint", "verify", copy, expect=1)
    assert "does not exist" in harness("checkpoint", "verify", "absent", expect=2)


IN_DETERMINED = """
import hashlib, json, pickle, sys, torch
from determined import pytorch
from torch import nn

class Witness(pytorch.PyTorchCallback):
    def __init__(self, trial):
        self.trial = trial

    def on_training_start(self):
        trial = self.trial
        weights = {k: hashlib.sha256(v.numpy().tobytes()).hexdigest() for k, v in trial.model.state_dict().items()}
        steps = {int(slots["step"]) for slots in trial.optimizer.state.values()}
        trial.seen = {"weights": weights, "steps": list(steps), "lr": trial.optimizer.param_groups[0]["lr"]}

    def on_checkpoint_write_end(self, checkpoint_dir):
        with open(f"{checkpoint_dir}/trial_state.pkl", "rb") as file:
            self.trial.seen["began_at"] = pickle.load(file)["batches_trained"] - self.trial.batches

class Trial(pytorch.PyTorchTrial):
    def __init__(self, context):
        self.context, self.batches = context, 0
        layers = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 4)
        self.model = context.wrap_model(nn.Sequential(*layers))
        self.optimizer = context.wrap_optimizer(torch.optim.Adam(self.model.parameters()))
        scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 5, 0.5)
        context.wrap_lr_scheduler(scheduler, pytorch.LRScheduler.StepMode.STEP_EVERY_BATCH)

    def build_callbacks(self):
        return {"witness": Witness(self)}

    def build_training_data_loader(self):
        return pytorch.DataLoader(torch.randn(64, 8), batch_size=8)

    build_validation_data_loader = build_training_data_loader

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.batches += 1
        loss = self.model(batch).square().mean()
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return loss

    def evaluate_batch(self, batch):
        return {"loss": 0.0}

with pytorch.init(hparams={"global_batch_size": 8}, enable_tensorboard_logging=False) as context:
    trial = Trial(context)
    pytorch.Trainer(trial, context).fit(max_length=pytorch.Batch(15), latest_checkpoint=sys.argv[1])
print(json.dumps(trial.seen))
"""


@pytest.mark.slow
@pytest.mark.determined
def test_real_determined_resumes_an_export(harness, lab, determined):
    (lab.code / "script.py").write_text(IN_DETERMINED)
    name = "accelerate-fsdp1-sharded2"
    ours = lab.run("samples:Sample", 12, start=resume_from(sample(name))).final
    for index, source in enumerate([sample(name), sample("det-0.13.8"), ours]):
        harness("checkpoint", "export", source, out := lab.folder / f"export-{index}", "--format", "determined")
        output = determined("script.py", out, cwd=lab.code)
        (restored,) = weights("det-0.13.8" if index == 1 else name)
        assert json.loads(output.splitlines()[-1]) == {"weights": restored, "steps": [12], "lr": 0.0025, "began_at": 12}


def test_a_script_whose_command_is_a_list_is_exported_for_determined(lab):
    lab.write(
        "train.py",
        "import harness, torch\nloop = harness.Loop(torch.nn.Linear(1, 1))\nfor _ in loop.steps(2):\n    pass",
    )
    result = lab.run(["python", "train.py"], 2)
    export(open_checkpoint(result.final), out := lab.folder / "out", "determined", trust_pickle=False)
    assert json.loads((out / "load_data.json").read_text())["trial_cls_spec"] == "python train.py"
