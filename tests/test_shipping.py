"""Follows docs/how-to/ship-a-model.md on a real pretrained model, and checks the numbers that it gives."""

import contextlib
import runpy
import shutil
import statistics

import pytest
import torch

from tests.support.pages import copy_page, run
from tests.support.paths import ROOT


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_lora_run_is_forked_compared_repeated_scored_and_exported(harness):
    folder = shutil.copytree(ROOT / "examples/lora_finetune", harness.folder / "lora_finetune")
    steps = copy_page(ROOT / "docs/how-to/ship-a-model.md", folder)
    printed = {command: run(command, shown, folder, harness.environment) for command, shown in steps}

    def losses(trial):
        return [(row["batches"], row["metrics"]["eval_loss"]) for row in trial["metrics"]["validation"]]

    def rates(trial):
        return [row["metrics"]["learning_rate"] for row in trial["metrics"]["training"]]

    parent, fork = harness.trial(1), harness.trial(2)
    assert (fork["exact"], losses(fork)[0], losses(fork)[1:] != losses(parent)[1:]) == (True, losses(parent)[0], True)
    assert rates(fork) == pytest.approx([2e-3 * share for share in (1, 1, 1, 5 / 6, 3 / 6, 1 / 6)])
    assert rates(parent) == [2e-3] * 6

    repeated = harness.json("experiment", "describe", 3)
    bests = [trial["best_validation"]["value"] for trial in repeated["trials"]]
    (sample,) = repeated["samples"]
    assert len(set(bests)) == 3
    assert (sample["mean"], sample["std"]) == pytest.approx((statistics.mean(bests), statistics.stdev(bests)))

    assert f"eval_loss {losses(fork)[-1][1]:.6g}" in [
        " ".join(line.split()) for line in printed["harness evaluate ../cooled"]
    ]
    assert sorted(file.name for file in (harness.folder / "adapter").iterdir()) == [
        "adapter_config.json",
        "adapter_model.safetensors",
    ]
    with contextlib.chdir(folder), torch.no_grad():
        exported = runpy.run_path("predict.py")
        model = exported["model"]
        tokens = exported["AutoTokenizer"].from_pretrained(exported["base"])(
            "Alice was beginning to", return_tensors="pt"
        )
        model.load_adapter(f"{fork['working_folder']}/adapter", "trained")  # as the script itself has saved it
        model.set_adapter("trained")
        assert torch.equal(model.eval()(**tokens).logits, exported["logits"])
        with model.disable_adapter():
            assert not torch.allclose(model(**tokens).logits, exported["logits"], atol=1e-2)
