"""Scripts that build a trial and fit it, and Determined's launchers."""

import re
import signal
import subprocess
import sys

import pytest

from tests.support.lab import saved_state

LAUNCHER = "python3 -m determined.launch"
TWO = {"resources": {"slots_per_trial": 2}}


def test_a_script_ends_on_the_bits_of_its_class_through_a_pause(lab):
    straight = lab.run("det_script:Net")
    data = {"pause_at": [4], "signals_all": True}
    paused = lab.run("python3 det_script.py 12 && touch chained", data=data, searcher={"max_length": None})
    assert (paused.trial["attempts"], paused.saved_at("pause")) == (2, [5])
    paused.assert_equals(straight)
    assert (paused.working_folder / "after-fit").read_text() == "x"
    assert (paused.working_folder / "chained").exists()


@pytest.mark.slow
def test_a_scripts_exception_keeps_its_traceback_and_spends_a_restart(lab):
    keys = {"min_checkpoint_period": {"batches": 4}, "max_restarts": 1}
    result = lab.run(["python3", "det_script.py"], data={"raise_at": [6]}, **keys)
    assert "using restart 1 of 1. ArithmeticError: the data is sour" in result.log
    assert result.log.count("in train_batch") == 1
    result.assert_equals(lab.run(["python3", "det_script.py"], **keys))


@pytest.mark.slow
def test_spawned_loader_workers_have_the_names(lab):
    assert lab.run("det_script:Net", 2, data={"spawns": True}).trial["batches"] == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "entrypoint",
    [
        f"{LAUNCHER}.torch_distributed python3 det_script.py",
        f"true && {LAUNCHER}.torch_distributed --nnodes 1 -- --trial det_script:Net",
        f"{LAUNCHER}.torch_distributed --trial det_script:Net",
        pytest.param(f"{LAUNCHER}.horovod python3 det_script.py", marks=pytest.mark.horovod),
        f"{LAUNCHER}.horovod --autohorovod --trial det_script:Net",
    ],
)
def test_launched_ranks_resume_exactly(lab, reference, entrypoint):
    paused = lab.run(entrypoint, data={"pause_at": [3]}, **TWO)
    assert paused.trial["attempts"] == 2
    assert saved_state(paused.final, "models/") == saved_state(reference("det_script:Net", **TWO).final, "models/")
    assert "[rank 0] batch 12/12" in paused.log


@pytest.mark.slow
def test_the_first_cause_among_launched_ranks_is_shown(lab):
    entrypoint = f"{LAUNCHER}.torch_distributed python3 det_script.py"
    failed = lab.run(entrypoint, data={"raise_at": [2]}, expect="ERROR", **TWO)
    assert failed.trial["message"].splitlines()[0] == "Rank 1: ArithmeticError: the data is sour"


@pytest.mark.slow
def test_a_scripts_own_process_group_finds_its_ranks(lab):
    code = (
        "import torch, torch.distributed as d; d.init_process_group('gloo'); d.all_reduce(t := torch.ones(1)); print(t)"
    )
    assert "[rank 1] tensor([2.])" in lab.run([*f"{LAUNCHER}.torch_distributed python -c".split(), code], **TWO).log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "expect", "message"),
    [
        (TWO, "ERROR", "Begin the entrypoint with"),
        ({"searcher": {"max_length": None}}, "ERROR", "fit() has no length"),
        ({"hparams": {"is_invalid": True}}, "COMPLETED", "too wide"),
    ],
)
def test_what_can_only_repeat_is_not_retried(lab, keys, expect, message):
    trial = lab.run("python3 det_script.py", max_restarts=1, expect=expect, **keys).trial
    assert (message in trial["message"], trial["attempts"]) == (True, 1)


@pytest.mark.slow
def test_a_search_stops_scripts_at_its_rungs(lab):
    searcher = {"name": "async_halving", "num_rungs": 2, "divisor": 3, "max_trials": 3, "max_length": {"batches": 9}}
    results = lab.search("python3 det_script.py 100", searcher=searcher, resources={"max_slots": 1})
    assert sorted(each.trial["batches"] for each in results) == [3, 3, 9]


PLAIN = """
import os, signal, sys, torch, harness, trial_api

class Net(trial_api.PyTorchTrial):
    def __init__(self, context, width):
        self.context = context
        self.model = context.wrap_model(torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(3, width)))
        self.optimizer = context.wrap_optimizer(torch.optim.Adam(self.model.parameters(), context.get_hparam("lr")))

    def build_training_data_loader(self):
        return trial_api.DataLoader(torch.arange(30.0).view(10, 3), batch_size=2, shuffle=True)

    build_validation_data_loader = build_training_data_loader

    def train_batch(self, batch, epoch_idx, batch_idx):
        if batch_idx == 6 and sys.argv[1] == "interrupted":
            os.kill(os.getpid(), signal.SIGINT)
        self.context.backward(loss := self.evaluate_batch(batch)["error"])
        self.context.step_optimizer(self.optimizer)
        return loss

    def evaluate_batch(self, batch):
        return {"error": self.model(batch).square().mean()}

if __name__ == "__main__":
    with harness.init(hparams={"lr": 0.1}) as context:
        trainer = harness.Trainer(Net(context, 2), context)
        path = trainer.fit(max_length=harness.Epoch(3), latest_checkpoint=sys.argv[2] if sys.argv[2:] else None)
    if context.distributed.rank == 0:
        assert harness.load_trial(path, trial_kwargs={"width": 2}).model[1].weight.equal(context.models[0][1].weight)
        print(path)
"""


@pytest.mark.slow
def test_under_plain_python_it_is_seeded_pauses_and_resumes_exactly(harness):
    (script := harness.folder / "plain.py").write_text(PLAIN)

    def run(*arguments):
        command = [sys.executable, script, *arguments]
        return subprocess.run(command, env=harness.environment, capture_output=True, text=True, check=False)

    straight, paused = run("straight"), run("interrupted")
    assert (straight.returncode, paused.returncode) == (0, 128 + signal.SIGINT), straight.stderr + paused.stderr
    resumed = run("resumed", re.search(r"latest_checkpoint='(.*)'", paused.stderr)[1])
    assert "Starting at batch 7" in resumed.stderr
    assert saved_state(resumed.stdout.strip()) == saved_state(straight.stdout.strip())
