"""Exit code 0, `COMPLETED` and a checkpoint's path each mean what they say."""

import os
import shutil
import signal

import psutil
import pytest

from harness.checkpoint.format.integrity import fault_in
from harness.cli.render.trials import outcome_lines
from harness.errors import HarnessError
from harness.service.connection import Reader
from harness.service.downloads import copy_out
from harness.service.queries import checkpoints, experiments
from harness.service.queries.outcome import shortfall_of
from tests.support.lab import Result
from tests.support.paths import SAMPLES

SCORED = "searched:Scored"
WAITS = """
import asyncio, os, signal, sys, time
def tell_pid():
    open("draft", "w").write(str(os.getpid()))
    os.rename("draft", "pid")
if os.path.exists("pid"):
    sys.exit()
"""
OBEDIENT = f"""{WAITS}
signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
tell_pid()
time.sleep(100)
"""
ASYNCHRONOUS = f"""{WAITS}
async def main():
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, (stop := asyncio.Event()).set)
    tell_pid()
    await stop.wait()
asyncio.run(main())
assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
open("ended well", "w")
"""
INTERRUPTIBLE = f"""{WAITS}
try:
    tell_pid()
    time.sleep(100)
except KeyboardInterrupt:
    pass
"""
TRAPS = "test -e pid && exit; trap 'exit 0' TERM; echo $$ > draft; mv draft pid; while :; do sleep 0.02; done"
REPORTS = """
import os, sys, determined as det
x = det.get_cluster_info().trial.hparams["x"]
if x == 1 and not os.path.exists("failed"):
    open("failed", "w")
    sys.exit(3)
with det.core.init() as core:
    core.train.report_validation_metrics(1, {"loss": x})
"""


def grid(*values, **searcher):
    return {"searcher": {"name": "grid", **searcher}, "hparams": {"x": {"type": "categorical", "vals": list(values)}}}


def flip_last_byte(file):
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize(
    ("command", "whom"),
    [
        ("python obedient.py", "the script"),
        ("cd . && sh obedient.sh", "the script"),
        pytest.param("python -m determined.launch.torch_distributed obedient.py", "the script", marks=pytest.mark.slow),
        ("python asynchronous.py", "the script"),
        ("python interruptible.py", "the script"),
        ("sh obedient.sh", "all"),
        ("sh traps.sh", "all that name it"),
    ],
)
def test_a_script_that_exits_0_when_told_to_stop_has_not_completed(lab, command, whom):
    lab.write("obedient.py", OBEDIENT)
    lab.write("obedient.sh", "trap : TERM; python obedient.py")
    lab.write("asynchronous.py", ASYNCHRONOUS)
    lab.write("interruptible.py", INTERRUPTIBLE)
    lab.write("traps.sh", TRAPS)
    experiment_id = lab.submit(command)
    lab.until((mark := Result(lab, experiment_id).working_folder / "pid").exists)
    script = psutil.Process(int(mark.read_text()))
    if whom == "all":
        os.killpg(os.getpgid(script.pid), signal.SIGTERM)
    else:
        if whom == "all that name it":  # as `pkill -f` chooses
            script.parent().terminate()
        script.send_signal(signal.SIGINT if "interruptible" in command else signal.SIGTERM)
    trial = lab.finish(experiment_id).trial
    assert [attempt.outcome for attempt in lab.store.attempts(trial["id"])] == ["paused", "completed"]
    assert trial["restarts"] == 0
    assert mark.with_name("ended well").exists() == ("asynchronous" in command)


def test_a_command_that_always_signals_itself_is_not_started_for_ever(lab):
    trial = lab.run("kill 0", expect="ERROR").trial
    assert (trial["attempts"], "as `kill 0` does" in trial["message"]) == (10, True)


def test_a_script_may_signal_a_process_of_its_own(lab):
    lab.write("obedient.py", OBEDIENT)
    waits = "until test -e pid; do sleep 0.01; done"
    assert lab.run(f"python obedient.py & {waits}; kill $(cat pid); wait").trial["attempts"] == 1


@pytest.mark.parametrize(
    ("trial", "advice"),
    [
        ("true", "harness.report({'lost': value})"),
        (SCORED, "--config searcher.metric=loss"),
    ],
)
def test_a_search_without_its_metric_fails_at_the_first_trial(lab, trial, advice):
    (only,) = lab.search(trial, 1, resources={"max_slots": 1}, expect="ERROR", **grid(1, 2, 3, metric="lost"))
    assert advice in only.trial["message"]
    if trial == SCORED:
        lab.resume(only, "searcher.metric=loss")
        assert [result.trial["state"] for result in lab.results(only.id)] == ["COMPLETED"] * 3


def test_a_search_whose_every_result_is_nan_has_no_best(lab):
    experiment = lab.store.experiment(lab.run(SCORED, 1, **grid("nan", "NaN", metric="score")).id)
    assert "No trial has a validation of score that is a number" in shortfall_of(lab.store, experiment.id)
    assert not any("Best" in line for line in outcome_lines(Reader(lab.store.home), experiment.id))


@pytest.mark.slow
def test_a_search_with_a_failed_trial_exits_1_and_retries_it_when_run_again(harness):
    (harness.code / "reports.py").write_text(REPORTS)
    config = harness.config("python reports.py", **grid(1, 2))
    output = harness("run", config, expect=1)
    assert "Best trial: 2" in output
    assert "1 of its 2 trials failed" in output
    assert harness.json("experiment", "wait", 1, expect=1)["state"] == "COMPLETED"
    assert "Best trial: 1" in harness("run", config)
    assert [harness.trial(number)["attempts"] for number in (1, 2)] == [2, 1]
    harness("experiment", "wait", 1)


def test_a_checkpoint_that_is_gone_or_damaged_is_never_shown_as_good(lab):
    result = lab.run(batches=2)
    path, experiment = result.final, lab.store.experiment(result.id)
    whole = shutil.copytree(path, lab.folder / "whole")
    harms = [
        lambda: shutil.rmtree(path),
        (path / "code.zip").unlink,
        lambda: os.truncate(path / "rank-0.safetensors", 100),
        lambda: flip_last_byte(path / "rank-0.safetensors"),
        lambda: flip_last_byte(path / "manifest.json"),
    ]
    for harm in harms:
        harm()
        now = Result(lab, result.id)
        assert [checkpoint["state"] for checkpoint in now.checkpoints] == ["DAMAGED"]
        assert (now.trial["best_checkpoint"], now.trial["latest_checkpoint"]) == (None, None)
        assert checkpoints.best(lab.store, experiment.id, 1) == []
        assert f"Its checkpoint is lost: {path}" in shortfall_of(lab.store, experiment.id)
        with pytest.raises(HarnessError, match=r"is gone|is damaged"):
            copy_out(lab.store, path.name, lab.folder / "download")
        shutil.copytree(whole, path, dirs_exist_ok=True)
        assert Result(lab, result.id).final == path
    assert shortfall_of(lab.store, experiment.id, reads_everything=True) is None


def test_damage_that_leaves_a_files_time_alone_is_remembered_once_found(tmp_path):
    folder = shutil.copytree(SAMPLES / "values-1", tmp_path / "copy")
    flip_last_byte(file := folder / "rank-0.safetensors")
    os.utime(file, (1000, 1000))
    assert fault_in(folder, reads_everything=False) is None
    assert fault_in(folder) == fault_in(folder, reads_everything=False) == f"{file} does not match its checksum"


def test_experiments_without_a_seed_get_different_ones(lab):
    numbers = [lab.submit(reproducibility={}) for _ in range(5)]
    assert len({lab.store.trials(number)[0].seed for number in numbers}) == 5


def test_trials_and_checkpoints_break_a_tie_alike(lab):
    lab.write(
        "tied.py",
        "import determined as det\nstep = det.get_cluster_info().trial.hparams['x']\nwith det.core.init() as core:\n"
        "    core.train.report_validation_metrics(step, {'loss': 1})\n"
        "    with core.checkpoint.store_path({'steps_completed': step}): pass",
    )
    experiment = lab.store.experiment(lab.run("python tied.py", **grid(9, 2)).id)
    assert experiments.describe(lab.store, experiment.id)["ranking"] == [1, 2]
    assert [view["trial_id"] for view in checkpoints.best(lab.store, experiment.id, 2)] == [1, 2]
