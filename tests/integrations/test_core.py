"""A script with a loop of its own."""

import json
from pathlib import Path

import pytest

from harness.service import control

SCRIPT = "python3 det_core.py"
LAUNCHER = "python3 -m determined.launch.torch_distributed"
NO_LENGTH = {"max_length": None}


def search(**keys):
    steps = {"step": {"type": "int", "minval": 1, "maxval": 1000}}
    searcher = {"name": "async_halving", "num_rungs": 3, "divisor": 2, "max_trials": 6, "max_concurrent_trials": 2}
    return {"hparams": steps, "searcher": searcher | keys}


def test_it_resumes_after_pauses_and_kills_with_one_history(lab):
    straight = lab.run(SCRIPT, searcher=NO_LENGTH)
    rough = lab.run(SCRIPT, searcher=NO_LENGTH, data={"pause_at": [3, 8], "die_at": [11]}, max_restarts=1)
    assert (rough.trial["attempts"], rough.trial["restarts"]) == (4, 1)
    assert "The command was killed by SIGKILL" in rough.log
    assert rough.trial["metrics"] == straight.trial["metrics"]
    assert rough.history("x") == [(step, step) for step in range(1, 17)]
    assert rough.history("best", "test") == [(16, 2)]
    kept = {each["batches"]: each["validation_metrics"] for each in rough.checkpoints if each["state"] == "COMPLETED"}
    assert kept == {4: {"loss": 4}, 16: {"loss": 16}}
    assert json.loads((rough.final / "metadata.json").read_text()) == {"steps_completed": 16}


def test_a_damaged_checkpoint_is_passed_over_and_the_last_is_never_dropped_quietly(lab):
    failed = lab.run(SCRIPT, data={"die_at": [10, 11]}, expect="ERROR")
    (failed.final / "state-0").write_text("999 8 1")
    failed = lab.resume(failed, expect="ERROR")
    assert "state-0 does not match its checksum" in failed.log
    assert failed.history("x")[-1] == (10, 10)
    for checkpoint in failed.checkpoints:
        Path(checkpoint["path"], "state-0").unlink()
    assert "Every checkpoint of this trial is damaged" in lab.resume(failed, expect="ERROR").trial["message"]


def test_a_warm_start_gets_the_other_trials_files(lab):
    first = lab.run(SCRIPT)
    assert lab.run(SCRIPT, searcher={"source_trial_id": first.trial["id"]}).history("x")[0] == (1, 17)


@pytest.mark.parametrize(
    ("entrypoint", "keys", "data"),
    [
        (SCRIPT, {"max_length": None, "time_metric": "batches", "max_time": 16}, {}),
        pytest.param(
            SCRIPT,
            {"max_length": None, "time_metric": "batches", "max_time": 16},
            {"never_saves": True, "stops_by_raising": True},
            marks=pytest.mark.slow,
        ),
        pytest.param(f"{SCRIPT} operations", {"max_length": 16}, {}, marks=pytest.mark.slow),
    ],
)
def test_a_search_stops_those_that_fall_behind(lab, entrypoint, keys, data):
    trials = [each.trial for each in lab.search(entrypoint, data=data, **search(**keys))]
    assert {trial["state"] for trial in trials} == {"COMPLETED"}
    assert {4, 16} <= {trial["batches"] for trial in trials} <= {4, 8, 16}
    assert min(trials, key=lambda trial: trial["hyperparameters"]["step"])["batches"] == 16


def test_the_furthest_checkpoint_is_the_latest(lab):
    saves = "[core.checkpoint.upload('.', {'steps_completed': n}, selector=str.isupper) for n in (1, 3, 2)]"
    result = lab.run(["python", "-c", f"import determined as det; core = det.core.init(); {saves}"])
    assert [each["batches"] for each in result.checkpoints if each["state"] == "COMPLETED"] == [3]


def test_invalid_hyperparameters_spend_no_restart(lab):
    trial = lab.run(SCRIPT, hparams={"step": 0}, max_restarts=2).trial
    assert (trial["attempts"], trial["message"]) == (1, "it would stand still")


def test_one_trial_of_a_search_can_be_killed(lab):
    grid = {"step": {"type": "categorical", "vals": [1, 2]}}
    number = lab.submit(SCRIPT, hparams=grid, data={"hold_at": 5}, searcher={"name": "grid"})
    lab.until(lambda: [trial.batches for trial in lab.store.trials(number)] == [4, 4])
    control.kill_trial(lab.store, 1)
    lab.until(lambda: len(lab.store.running_attempts()) == 1)
    lab.release(number)
    lab.finish(number)
    assert [each.trial["state"] for each in lab.results(number)] == ["CANCELED", "COMPLETED"]


@pytest.mark.slow
def test_launched_ranks_pause_together_and_share_a_checkpoint(lab):
    result = lab.run(f"{LAUNCHER} {SCRIPT}", data={"pause_at": [5]}, resources={"slots_per_trial": 2})
    assert (result.trial["attempts"], result.history("x")[-1]) == (2, (16, 32))
    assert sorted(path.name for path in result.final.glob("state-*")) == ["state-0", "state-1"]
    assert "[rank 0] step 16" in result.log


OWN_LAUNCHER = """
import subprocess, sys, determined as det
info = det.get_cluster_info()
size = len(info.slot_ids)
if len(sys.argv) == 1:
    wrap = lambda rank: ["python3", "-m", "determined.launch.wrap_rank", rank, "--", "python3", __file__, rank]
    sys.exit(max(each.wait() for each in [subprocess.Popen(wrap(str(rank))) for rank in range(size)]))
rank = int(sys.argv[1])
place = dict(rank=rank, size=size, local_rank=rank, local_size=size, cross_rank=info.container_rank, cross_size=1)
with det.core.init(distributed=det.core.DistributedContext(**place, chief_ip=info.container_addrs[0])) as core:
    ranks = core.distributed
    print(ranks.gather(rank), ranks.allgather_local(-rank), ranks.broadcast(f"from {rank}"))
    uuid = core.checkpoint.upload(".", {"steps_completed": 1, f"by {rank}": 1}, shard=True, selector="own.py".__eq__)
    core.checkpoint.download(uuid, "copy")
    print(sorted(core.checkpoint.get_metadata(uuid)))
"""


def test_a_script_may_launch_its_own_ranks(lab):
    lab.write("own.py", OWN_LAUNCHER)
    result = lab.run("python own.py", resources={"slots_per_trial": 3})
    assert "[rank 0] [0, 1, 2] [0, -1, -2] from 0" in result.log
    assert "[rank 2] None [0, -1, -2] from 0" in result.log
    assert "[rank 1] ['by 0', 'by 1', 'by 2', 'steps_completed']" in result.log
    assert sorted(path.name for path in (result.working_folder / "copy").iterdir()) == ["metadata.json", "own.py"]


@pytest.mark.parametrize(
    ("entrypoint", "attempts", "message"),
    [
        ("python3 absent.py", 1, "can't open file"),
        ("model_def.Trial", 1, "module:Class"),
        (["absent-program"], 1, "absent-program"),
        ("python3 -c 'import absent'", 1, "ModuleNotFoundError: No module named 'absent'"),
        ("python3 -c 'from determined.keras import TFKerasTrial'", 1, "Write a PyTorchTrial"),
        ("python3 -c '1/0'", 2, "ZeroDivisionError: division by zero"),
        ("python3 -c 'import queue; queue.Queue().get_nowait()'", 2, "queue.Empty"),
        ("echo 'ImportError: harmless'; exit 1", 2, "exited with code 1"),
        ("exit 3", 2, "exited with code 3"),
    ],
)
def test_a_failure_says_why_and_is_retried_only_if_that_may_help(lab, entrypoint, attempts, message):
    trial = lab.run(entrypoint, max_restarts=1, expect="ERROR").trial
    assert message in trial["message"]
    assert trial["attempts"] == attempts


def test_python_is_ours_and_has_our_names_whatever_the_path_holds(lab):
    (real := lab.folder / "real/determined").mkdir(parents=True)
    (real / "__init__.py").write_text("raise SystemExit('the real one')")
    inner = "import determined, harness; print(determined.get_cluster_info().trial.hparams)"
    lab.write("outer.py", f"import subprocess, sys\nsubprocess.check_call([sys.executable, '-c', {inner!r}])")
    assert "{'global_batch_size': 4}" in lab.run(f"PYTHONPATH={real.parent} python3 outer.py").log


STANDALONE = """
import determined as det
assert det.get_cluster_info() is None
with det.core.init(checkpoint_storage="kept") as core:
    core.train.report_training_metrics(1, {"x": 1.5})
    with core.checkpoint.store_path() as (path, uuid):
        (path / "x").write_text("saved")
    with core.checkpoint.restore_path(uuid) as path:
        print((path / "x").read_text(), path.parent.name, core.preempt.should_preempt())
    core.checkpoint.delete(uuid)
    try:
        core.checkpoint.download(uuid, "copy")
    except det.errors.CheckpointNotFound:
        print("gone")
"""


def test_outside_an_experiment_it_prints_and_stores(harness):
    first, _, *rest = harness("python", "-u", "-c", STANDALONE).splitlines()
    assert [first, *rest] == ["step 1  training    x=1.5", "saved kept False", "gone"]
