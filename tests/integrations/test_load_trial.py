import shutil
import subprocess
import sys

import pytest
import torch

import harness
from tests.support.lab import TRIALS, copy_trials_named_in

LABELLED = """
from pathlib import Path
from noisy import Noisy

class Trial(Noisy):
    version = {version}

    def after_optimizer(self):
        self.sizes = [Path(name).stat().st_size for name in ("small.txt", "large.bin") if Path(name).exists()]
"""


@pytest.mark.oldest_torch
def test_the_trained_trial_comes_back_in_eval_mode_from_a_copy(lab):
    result = lab.run("contract:OneWeight", 4)
    copy = shutil.copytree(result.final, lab.folder / "elsewhere")
    shutil.rmtree(result.code)
    rng = torch.get_rng_state()
    trial = harness.load_trial(str(copy))
    assert (trial.model.weight.item(), trial.model.training) == (-10, False)
    assert trial.context.get_hparam("global_batch_size") == 4
    assert torch.equal(torch.get_rng_state(), rng)


def test_each_checkpoint_gets_its_own_code_and_files(lab, monkeypatch):
    lab.write("small.txt", "abc")
    lab.write("large.bin", "x" * 2_000_000)
    checkpoints = []
    for version in (1, 2):
        lab.write("labelled.py", LABELLED.format(version=version))
        checkpoints.append(lab.run("labelled:Trial", 2).final)
    trials = [harness.load_trial(path) for path in checkpoints]
    assert [(trial.version, trial.sizes) for trial in trials] == [(1, [3, 2_000_000]), (2, [3, 2_000_000])]
    assert "labelled" not in sys.modules
    shutil.rmtree(lab.store.home.experiment(1) / "code")
    monkeypatch.chdir(lab.code)
    trial = harness.load_trial(checkpoints[0])
    assert (trial.version, trial.sizes) == (1, [3, 2_000_000])


@pytest.mark.oldest_torch
def test_wrapped_state_is_restored_and_pickles_only_on_trust(lab, monkeypatch):
    path = lab.run("stepping:WithState").final
    with pytest.warns(UserWarning, match="objects/replay was not restored"):
        wary = harness.load_trial(path)
    trusting = harness.load_trial(path, trust_pickle=True)
    assert (len(wary.replay.items), len(trusting.replay.items)) == (0, 5)
    assert not wary.ema.training

    monkeypatch.syspath_prepend(TRIALS)
    from stepping import WithState

    own = harness.load_trial(path, WithState, trust_pickle=True)
    assert type(own) is WithState
    assert torch.equal(own.ema[0].weight, wary.ema[0].weight)


def test_a_path_that_is_no_checkpoint(tmp_path):
    with pytest.raises(harness.HarnessError, match=r"holds no saved state"):
        harness.load_trial(tmp_path)
    with pytest.raises(harness.HarnessError, match="does not exist"):
        harness.load_trial(tmp_path / "absent")


NOTEBOOK = """
import harness
from noisy import Noisy

class Cell(Noisy):
    pass

with harness.init(hparams={"global_batch_size": 4}) as context:
    path = harness.Trainer(Cell(context), context).fit(max_length=harness.Batch(1))
try:
    harness.load_trial(path)
except harness.HarnessError as error:
    print(error)
print(type(harness.load_trial(path, trial_class=Cell)).__name__)
"""


@pytest.mark.slow
def test_a_class_from_a_notebook_says_what_to_pass(lab):
    copy_trials_named_in("noisy", lab.code)
    printed = subprocess.check_output([sys.executable, "-"], input=NOTEBOOK, cwd=lab.code, text=True)
    assert printed.splitlines() == [
        "The checkpoint lacks the code of Cell, as when that was defined in a notebook or inside a function. "
        "Define the class, and pass it: harness.load_trial(path, trial_class=Cell)",
        "Cell",
    ]
