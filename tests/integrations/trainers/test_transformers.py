"""An unchanged script for the Trainer of transformers."""

import json
import shutil
import subprocess
import sys

import pytest

from harness.checkpoint.format.integrity import fault_in
from harness.service import control
from tests.support.lab import resume_from, warm_start
from tests.support.scripts import cases, ends_of, on_ranks
from tests.training.state.test_faults import flip

pytestmark = pytest.mark.slow
SCRIPT = "script_transformers"


@cases(
    (("persistent", "bf16", "subclass"), [1, 3, 9], [8]),
    (("stream", "workers"), [2, 6], []),
    (("stream",), [3], [8]),
    (("saves",), [3], [1, 5]),
    (("lora",), [2], []),
    (("too large",), [5], []),
    (("twice",), [11], [14]),
)
def test_it_resumes_exactly(scripts, variant, pauses, kills):
    scripts.check_exact(SCRIPT, *variant, pauses=pauses, kills=kills)


def test_it_resumes_exactly_under_torchrun(scripts):
    _, paused = scripts.check_exact(SCRIPT, pauses=[2], **on_ranks(2))
    assert (paused.final / "rng_state_1.pth").exists()


def test_a_new_process_records_metrics_and_saves_the_librarys_layout(scripts):
    scripts.python = "python"
    result = scripts.run(SCRIPT)
    (end,) = ends_of(result)
    assert result.history() == [(log["step"], log["loss"]) for log in end["logs"] if "loss" in log]
    assert result.history("eval_loss", "validation") == [
        (e["step"], e["eval_loss"]) for e in end["logs"] if "eval_loss" in e
    ]
    assert result.history("eval_loss", "test") == [(9, end["evaluation"])]
    assert (result.trial["batches"], result.trial["total_batches"]) == (9, 9)
    assert {"model.safetensors", "optimizer.pt", "scheduler.pt"} < {each.name for each in result.final.iterdir()}
    assert json.loads((result.final / "trainer_state.json").read_text())["global_step"] == 9
    assert fault_in(result.final) is None
    assert not any(b"must_not_be_saved" in each.read_bytes() for each in result.final.glob("*.bin"))
    assert len(list(result.final.parent.iterdir())) <= 2  # the latest and the best


def test_a_damaged_checkpoint_is_passed_over_and_a_whole_one_starts_other_experiments(scripts, lab):
    calm = scripts.run(SCRIPT, checkpoint_storage={"save_trial_latest": 9}, min_checkpoint_period={"batches": 2})
    (halfway,) = (each["path"] for each in calm.checkpoints if each["batches"] == 4)
    assert ends_of(scripts.run(SCRIPT, start=resume_from(halfway))) == ends_of(calm)
    warmed = scripts.run(SCRIPT, start=warm_start(calm.final))
    assert warmed.history()[0][1] < calm.history()[0][1]

    killed = lab.run(
        **scripts.keys(SCRIPT, kills=[5], min_checkpoint_period={"batches": 2}) | {"max_restarts": 0}, expect="ERROR"
    )
    flip(killed.final / "model.safetensors")
    control.continue_(lab.store, killed.id, [])
    resumed = lab.finish(killed.id)
    assert "Falling back to an earlier checkpoint" in resumed.log
    assert ends_of(resumed) == ends_of(calm)


def test_a_changed_rate_takes_effect_and_the_configs_length_ends_the_training(scripts, lab):
    short = scripts.run(SCRIPT, searcher={"max_length": {"batches": 3}})
    assert [end["steps"] for end in ends_of(short)] == [3]
    longer = lab.resume(short, "searcher.max_length.batches=6", "hyperparameters.lr=0.1")
    assert dict(longer.history("learning_rate"))[6] == pytest.approx(0.1 * 4 / 9)


def test_weights_that_diverge_are_not_saved(scripts):
    diverged = scripts.run(SCRIPT, hparams={"lr": 1e30}, expect="ERROR")
    assert diverged.trial["diverged"]
    assert not diverged.checkpoints
    assert "replay" not in diverged.trial["message"]


def test_a_pause_keeps_the_shell_from_its_next_command(scripts, lab):
    keys = scripts.keys(SCRIPT, pauses=[2])
    lab.write("run.sh", f"{keys['trial'].replace('{{lr}}', '0.01')}\necho once >> published\n")
    result = lab.run(**keys | {"trial": "bash run.sh; echo twice >> published"})
    assert result.trial["attempts"] == 2
    assert (result.working_folder / "published").read_text().split() == ["once", "twice"]


def test_one_key_turns_it_off(scripts):
    result = scripts.run(SCRIPT, runtime={"attach": False})
    assert (len(ends_of(result)), result.history(), result.checkpoints) == (1, [], [])


def test_a_release_that_is_not_supported_is_refused(scripts, lab):
    lab.write("old.py", "import transformers\ntransformers.__version__ = '4.57.6'\nimport script_transformers")
    trial = lab.run(**scripts.keys("old") | {"max_restarts": 1}, expect="ERROR").trial
    assert trial["message"].startswith("Cannot attach to transformers 4.57.6: that release is not supported.")
    assert trial["attempts"] == 1


WITH_THE_CORE_API = """
import determined as det, sys, transformers
from determined.transformers import DetCallback

with det.core.init(distributed=det.core.DistributedContext.from_torch_distributed()) as core:
    if "DetCallback" in sys.argv[1]:
        callback = DetCallback(core, None, filter_metrics=["loss"], user_data={"task": "lines"})
        transformers.trainer.DEFAULT_CALLBACKS.append(callback)
    import script_transformers
"""


def test_a_script_with_the_core_api_is_attached_only_through_determineds_callback(scripts, lab):
    lab.write("core.py", WITH_THE_CORE_API)
    _, paused = scripts.check_exact("core", "DetCallback", pauses=[4])
    assert paused.trial["metrics"]["training"][0]["metrics"].keys() == {"loss", "batches", "epochs"}
    assert json.loads((paused.final / "my_data.json").read_text()) == {"task": "lines"}
    assert not scripts.run("core").checkpoints


AS_DETERMINEDS_EXAMPLES = """
import determined as det, sys, transformers
from determined.pytorch import dsat
from determined.transformers import DetCallback
from script_parts import Points, during_step, end_with, torch

class Model(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).pow(2).mean()}

class Interruptions(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        during_step(state.global_step + 1)

sys.modules["transformers"].__version__ = "4.28.1"
with det.core.init() as core:
    args = transformers.TrainingArguments(
        OUTPUT, max_steps=9, logging_steps=2, eval_strategy="steps", eval_steps=3, save_steps=3, use_cpu=True
    )
    callback = DetCallback(core, args, user_data={"task": "lines"})
    trainer = transformers.Trainer(Model(4, 1), args, train_dataset=Points(40), eval_dataset=Points(4))
    trainer.add_callback(callback), trainer.add_callback(Interruptions())
    with dsat.dsat_reporting_context(core, op=callback.current_op):
        steps = trainer.train().global_step
    during_step(99)
    trainer.evaluate()
    end_with(trainer.model, steps=steps)
"""


def test_determineds_callback_reports_saves_and_resumes_on_an_older_transformers(scripts, lab, tmp_path):
    lab.write("old.py", AS_DETERMINEDS_EXAMPLES.replace("OUTPUT", repr(str(tmp_path / "shared-output"))))
    result = scripts.run("old", pauses=[2], kills=[5, 99], searcher={"max_length": {"batches": 7}})
    assert (result.trial["attempts"], [end["steps"] for end in ends_of(result)]) == (4, [7])
    assert result.saved_at() == [2, 3, 6, 7]
    assert [(each["batches"], each["exact"]) for each in result.trial["resumes"]] == [(2, False), (3, False)]
    reported = {group: [row["batches"] for row in rows] for group, rows in result.trial["metrics"].items() if rows}
    assert reported == {"training": [2, 4, 6], "validation": [3, 6, 7], "test": [7]}
    assert json.loads((result.final / "my_data.json").read_text()) == {"task": "lines"}
    assert not list(tmp_path.glob("shared-output/checkpoint-*"))


def test_outside_an_experiment_nothing_is_touched():
    code = "import sys; print([each for each in sys.meta_path if 'harness.' in repr(each)])"
    command = [shutil.which("harness", path=sys.prefix + "/bin"), "python", "-c", code]
    assert subprocess.check_output(command, text=True) == "[]\n"
