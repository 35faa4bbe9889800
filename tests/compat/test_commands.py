"""Determined's command line and client."""

import csv
import json
import tarfile

import pytest
import torch

from harness.snapshots.code_folder import CodeFolder

CLIENT = """
import json, sys, torch
from determined import pytorch
from determined.experimental import Determined, client

client.login(master="anywhere")
experiment = client.create_experiment(json.load(open(sys.argv[1])), "project")
assert experiment.wait() == client.ExperimentState.COMPLETED
(trial,) = Determined().get_experiment(experiment.id).list_trials(client.TrialSortBy.BEST_VALIDATION_METRIC)
assert trial.state is client.TrialState.COMPLETED and trial.hparams == {"global_batch_size": 4}
report = next(client.iter_trials_metrics([trial.id], "training"))
assert report.steps_completed == 4 == len(report.batch_metrics)
assert abs(sum(each["loss"] for each in report.batch_metrics) / 4 - report.metrics["loss"]) < 1e-6
assert "12/12" in list(trial.logs(tail=1))[0]
best = experiment.top_checkpoint()
assert best.uuid == trial.select_checkpoint(best=True).uuid == experiment.list_checkpoints()[0].uuid
assert trial.select_checkpoint(latest=True).metadata == {"steps_completed": 12}
assert best.training.trial_id == trial.id and "loss" in best.training.validation_metrics["avgMetrics"]
best.add_metadata({"note": 1})
path = client.get_checkpoint(best.uuid).download()
assert best.download() == path and json.load(open(f"{path}/metadata.json"))["note"] == 1
weights = torch.load(f"{path}/state_dict.pth")["models_state_dict"][0]
assert pytorch.load_trial_from_checkpoint_path(path, map_location="cpu").model[0].weight.equal(weights["0.weight"])
experiment.add_label("kept")
assert [each.id for each in client.list_experiments(labels=["kept"])] == [1] and not client.list_experiments(name="z")
"""
ABSENT = """
import determined as det
for statement in sys.argv[1:]:
    try:
        exec(statement)
    except (ImportError, AttributeError) as error:
        print(error)
"""


@pytest.mark.slow
def test_the_client_and_the_downloads(harness):
    harness("python", "-c", CLIENT, harness.config("det_script:Net", min_validation_period={"batches": 4}))
    (best,) = harness.json("e", "lc", 1, "--best", 1)
    for arguments in (["t", "download", 1, "--best"], ["c", "download", best["uuid"]], ["e", "download", 1]):
        path = harness(*arguments, "-o", arguments[0], "-q").strip()
        assert torch.load(f"{path}/state_dict.pth")["optimizers_state_dict"][0]["state"][0]["step"] == best["batches"]
    assert "Model definition test succeeded" in harness("e", "create", harness.code / "const.yaml", "--test", "--local")
    assert len(harness.json("e", "ls")) == 1


def test_a_name_that_we_lack_says_what_to_use(harness):
    lacking = {
        "import determined.keras": "Write a PyTorchTrial",
        "from determined import keras": "Write a PyTorchTrial",
        "det.experimental.client.get_model('x')": "no model registry",
        "from determined.experimental import Model": "no model registry",
        "det.experimental.Determined().create_model('x')": "no model registry",
        "import determined.launch.deepspeed": "zero or fsdp",
        "from determined.core import Absent": "does not provide determined.core.Absent",
    }
    said = harness("python", "-c", f"import sys\n{ABSENT}", *lacking).splitlines()
    assert [words in line for words, line in zip(lacking.values(), said, strict=True)] == [True] * len(lacking)


@pytest.mark.slow
def test_the_daily_commands(harness):
    config = harness.config("python3 det_core.py", environment={"image": "x"}, description="counting")
    (extra := harness.folder / "extra.txt").touch()
    created = harness("e", "create", config, harness.code, "--paused", "-i", extra)
    assert created.splitlines()[1:] == ["Created experiment 1", "To watch it in a browser: harness ui"]
    assert "environment.image" in created
    assert list(csv.reader(harness("e", "ls", "--csv").splitlines()))[1][:3] == ["1", "counting", "PAUSED"]
    assert harness("-m", "anywhere", "e", "create", config, "--test").splitlines()[-2].split()[:2] == ["step", "1"]
    harness("e", "unpause", 1)
    harness("e", "wait", 1, "--polling-interval", 1)
    assert "step 16  test" in harness("e", "create", config, "-f", "--config", "hyperparameters.step=2")
    assert json.loads(next(csv.DictReader(harness("e", "lt", 2, "--csv").splitlines()))["H-Params"])["step"] == 2
    assert harness("t", "logs", 1, "--head", 2).split() == [
        "harness:",
        "Running",
        "on",
        "the",
        "CPU.",
        "step",
        "1",
        "training",
        "x=1",
    ]
    assert harness("t", "logs", 1, "--tail", 1).split() == ["step", "16", "test", "best=2"]
    harness("e", "describe", "1,2", "--metrics", "--outdir", "tables")
    assert len((harness.folder / "tables/workloads.csv").read_text().splitlines()) == 1 + 2 * (16 + 8 + 1)
    best, latest = harness.json("e", "lc", 1)
    assert harness.json("c", "describe", best["uuid"])["batches"] == 4
    assert harness("t", "download", 1, "--latest", "-o", "out", "-q") == f"{harness.folder / 'out'}\n"
    assert (harness.folder / "out/state-0").read_text() == "16 16 1"
    assert "--yes" in harness("c", "delete", latest["uuid"], expect=2)
    harness("c", "delete", latest["uuid"], "--yes")
    harness("e", "set", "gc-policy", 2, "--save-trial-best", 0, "--yes")
    assert [each["batches"] for each in harness.json("c", "ls")] == [4, 16]
    assert len(list(harness.home.glob("experiments/*/trial-*/checkpoints/*"))) == 2
    harness("e", "label", "add", 1, "no")
    harness("e", "set", "name", 1, "1e-4")
    harness("e", "archive", 2)
    assert [(each["name"], each["labels"]) for each in harness.json("e", "ls")] == [("1e-4", ["no"])]
    assert len(harness.json("e", "ls", "-a")) == 2
    with tarfile.open(harness.folder / harness("e", "download-model-def", 1).strip()) as archive:
        assert {"det_core.py", "extra.txt"} <= set(archive.getnames())
    (harness.folder / "more.yaml").write_text("hyperparameters: {step: 10}")
    harness("e", "continue", 1, "--config-file", "more.yaml", "-f")
    assert harness.trial()["metrics"]["training"][-1]["metrics"] == {"x": 4 + 12 * 10}
    assert "step: 10" in harness("e", "config", 1)
    assert "no model registry" in harness("model", "list", expect=2)


def test_detignore_and_includes(tmp_path):
    for name in ("code/a.py", "code/runs/b.py", "code/sub/c.log", "code/sub/keep.log", "beside/lib/d.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "code/.detignore").write_bytes(b"\xef\xbb\xbfruns/\r\n# logs\r\n*.log\r\n!keep.log\r\n")
    found = CodeFolder(tmp_path / "code", (), [tmp_path / "beside/lib"])
    assert sorted(found.files) == [".detignore", "a.py", "lib/d.py", "sub/keep.log"]
