import json
import shutil

import pytest
import torch
import yaml

from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.events import CheckpointSaved, Ended, MetricsReported
from tests.support.lab import wait_for
from tests.support.paths import ROOT

FINETUNE = ROOT / "examples/finetune_lm/fsdp.yaml"
SHORTER = [f"--config={each}" for each in ("searcher.max_length.batches=10", "hyperparameters.sequence_length=32")]

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def curve(trial, group="training", name="loss"):
    return {row["batches"]: row["metrics"][name] for row in trial["metrics"][group]}


def test_a_language_model_is_killed_on_two_ranks_and_goes_on_on_one(harness):
    harness.environment["THP_MEM_ALLOC_ENABLE"] = "1"  # or half of the time goes to faulting in large tensors' pages
    harness("experiment", "create", FINETUNE, *SHORTER, "--config=min_checkpoint_period.batches=4")
    attempt = AttemptFolder(harness.experiment_folder() / "trial-1/attempt-1")

    def is_past_a_checkpoint():
        """Read the events, since a command for each look would take a core from the two ranks."""
        events = attempt.read_events(0)[0]
        assert not any(isinstance(event, Ended) for event in events), harness("trial", "logs", 1)
        is_past = any(isinstance(event, MetricsReported) and event.batches == 6 for event in events)
        return is_past and any(isinstance(event, CheckpointSaved) for event in events)

    wait_for(is_past_a_checkpoint, seconds=900)
    harness("experiment", "kill", 1)
    harness("experiment", "continue", 1, "--config", "resources.slots_per_trial=1")
    harness("experiment", "wait", 1)
    assert "The number of ranks was 2 and is now 1" in harness("trial", "logs", 1)
    harness("run", FINETUNE, *SHORTER, "--fresh", "--config=resources.slots_per_trial=1")

    moved, straight = harness.trial(1), harness.trial(2)
    assert list(curve(moved)) == [2, 4, 6, 8, 10]
    assert curve(moved) == pytest.approx(curve(straight), abs=1e-3)
    before, after = curve(moved, "validation", "perplexity").values()
    assert after < 0.8 * before


SCRIPTS = {
    "lora_finetune": "--steps 6 --length 4",
    "lightning_digits": "--epochs 3",
    "plain_loop": "--epochs 3",
}


def short_form(lab, warm_python, name, **changes):
    """Return the example's search as keys for the lab, with a shorter script."""
    shutil.copytree(ROOT / "examples" / name, lab.code, dirs_exist_ok=True)
    config = yaml.safe_load((lab.code / "search.yaml").read_text())
    entrypoint = f"{config['entrypoint'].replace('python', warm_python, 1)} {SCRIPTS[name]}"
    return {"trial": entrypoint, "hparams": config["hyperparameters"], "searcher": config["searcher"] | changes}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_search_over_a_script_picks_its_winner_whatever_interrupts_it(lab, warm_python, name):
    is_lora = name == "lora_finetune"
    length = {"batches": 6} if is_lora else {"epochs": 3}
    keys = short_form(lab, warm_python, name, max_trials=3, num_rungs=2, max_length=length)
    metric, trials = keys["searcher"]["metric"], lab.search(**keys)
    at_the_rung = [each.history(metric, "validation")[0][1] for each in trials]
    winner = trials[at_the_rung.index(min(at_the_rung))]
    (first, before), *_, (last, after) = winner.history(metric, "validation")
    assert sorted(each.trial["batches"] for each in trials) == [first, first, last]
    assert (last, after < before) == (3 * first, True)

    plan = "SIGTERM@1,SIGKILL@3" if is_lora else "SIGTERM@20,SIGKILL@40"
    single = {"name": "single", "metric": metric, "max_length": None}
    environment = {"environment_variables": [f"INTERRUPTIONS={plan}"]}
    rough = lab.run(
        keys["trial"], hparams=winner.trial["hyperparameters"], searcher=single, environment=environment, max_restarts=1
    )
    assert (rough.trial["attempts"], rough.trial["restarts"], rough.trial["exact"]) == (3, 1, True)
    assert rough.trial["metrics"] == winner.trial["metrics"]
    assert torch.equal(weights_of(rough), weights_of(winner))


def weights_of(result):
    """Return the weights that the script saved itself, after its training."""
    (file,) = (each for name in ("final.*", "adapter/*.safetensors") for each in result.working_folder.glob(name))
    state = torch.load(file, weights_only=False)
    return torch.cat([each.flatten() for each in state.get("state_dict", state).values()])


@pytest.mark.parametrize(
    ("name", "edit", "exit_code"), [("lightning_digits", "", 0), ("plain_loop", "* next(draws)", 1)]
)
def test_check_tells_whether_a_script_resumes_exactly(harness, warm_python, name, edit, exit_code):
    script = (ROOT / "examples" / name / "train.py").read_text().replace("labels)\n", f"labels) {edit}\n", 1)
    (harness.folder / "train.py").write_text(f"draws = (n for n in range(1, 99))\n{script}")
    found = json.loads(harness("check", "--json", "--", *warm_python.split(), "train.py", expect=exit_code))
    assert (found["exact"], found["paused_at"]) == (not exit_code, 7)
