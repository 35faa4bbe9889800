"""`harness run` goes on with an experiment only if nothing that its trials read has been edited."""

import pytest
import torch

from harness.config.loading import load_config
from harness.protocol.initial_checkpoint import InitialCheckpoint
from harness.service.submit import submission
from harness.service.submit.edits import Edits
from harness.snapshots.linked_paths import last_activity, last_change
from harness.snapshots.working_folder import WorkingFolder
from tests.snapshots.test_working_folder import write
from tests.support.lab import wait_for, warm_start

FILES = {
    "go.sh": "cat settings.* table$(echo s).csv > /dev/null; cat shards/* > /dev/null; test ! -e override.json",
    "settings.json": "{}",
    "tables.csv": "1\n",
    "shards/0.txt": "0",
    "README.md": "About it.",
    "output.txt": "one line\n",
    "train.log": "one line\n",
}


def counted(lab, experiment_id, files):
    """Return the edits that count after writing those files, and put the folder back."""
    write(lab.code, files)
    path = lab.folder / "experiment.yaml"
    code = submission.submission_of(load_config(path), path, lab.code, InitialCheckpoint()).code
    found = Edits(lab.store, lab.store.experiment(experiment_id), code).that_count()
    for name in files:
        (lab.code / name).unlink()
    write(lab.code, {name: FILES[name] for name in files.keys() & FILES.keys()})
    return found


@pytest.mark.parametrize("keeps_access_times", [True, False])
def test_which_edits_count(lab, monkeypatch, keeps_access_times):
    if not keeps_access_times:
        monkeypatch.setattr(WorkingFolder, "files_read", lambda _: None)
    write(lab.code, FILES)
    result = lab.run("sh go.sh")
    for name in ("go.sh", "settings.json", "tables.csv", "shards/0.txt", "shards/1.txt", "override.json", "new.py"):
        assert counted(lab, result.id, {name: "2\n"}) == [name]
    assert counted(lab, result.id, {"shards/0.txt": "0 and more"}) == ["shards/0.txt"]
    grown = dict.fromkeys(("output.txt", "train.log"), "one line\nand another\n")
    assert counted(lab, result.id, grown | {"results.yaml": "", "shards/download.log": "", ".#a.py": ""}) == []
    if WorkingFolder(result.working_folder.parent).files_read() is not None:
        assert counted(lab, result.id, {"README.md": "Rewritten.", "output.txt": ""}) == []


def test_a_file_that_the_code_names_counts_before_it_is_read(lab):
    write(lab.code, FILES)
    waiting = lab.submit("sh go.sh; cat tables.csv")
    assert counted(lab, waiting, {"tables.csv": "2\n", "train.log": "", "output.txt": "one line\nmore"}) == [
        "tables.csv"
    ]


def test_files_outside_the_code_folder(lab):
    torch.save(torch.nn.Sequential(torch.nn.Linear(8, 16)).state_dict(), weights := lab.folder / "weights.pt")
    write(lab.folder, {"outside.json": "1"})
    result = lab.run(f"cat {lab.folder}/outside.json", start=warm_start(weights))
    assert counted(lab, result.id, {}) == []
    finished_at = last_activity(result.working_folder.parent.glob("attempt-*"))
    wait_for(lambda: write(lab.folder, {"outside.json": "2"}) or last_change(lab.folder / "outside.json") > finished_at)
    weights.write_bytes(weights.read_bytes())
    assert counted(lab, result.id, {}) == [str(lab.folder / "outside.json"), str(weights)]


LOOKS_AROUND = """
import glob, os, own_library
found = glob.glob("shard-*"), os.listdir("images"), os.path.exists("use.flag"), os.path.exists(f"{'extra'}.json")
for name in os.listdir():
    if name.endswith("tsv"):
        open(name).read()
open("log.txt", "a")
"""


def test_files_that_a_trial_only_looks_for(lab, monkeypatch):
    write(lab.folder, {"lib/own_library.py": "", "data/train.csv": "1"})
    monkeypatch.setenv("PYTHONPATH", str(lab.folder / "lib"))
    monkeypatch.syspath_prepend(lab.folder / "lib")
    write(lab.code, {"looks.py": LOOKS_AROUND, "images/0.png": "", "use.flag": "", "part0.tsv": "0"})
    result = lab.run("python looks.py", data={"folder": str(lab.folder / "data")})
    for name in ("shard-1", "images/1.png", "extra.json"):
        assert counted(lab, result.id, {name: "1"}) == [name]
    if WorkingFolder(result.working_folder.parent).files_read() is not None:
        assert counted(lab, result.id, {"part1.tsv": "1"}) == ["part1.tsv"]
    assert (
        counted(lab, result.id, {"log.txt": "", "images/log.txt": "", "results.yaml": "", "found/new/a.png": ""}) == []
    )

    (lab.code / "use.flag").unlink()
    outside = {"data/train.csv": "2", "data/train.log": "", "lib/own_library.py": "edited = True"}
    finished_at = last_activity(result.working_folder.parent.glob("attempt-*"))
    wait_for(lambda: write(lab.folder, outside) or last_change(lab.folder / "data/train.csv") > finished_at)
    expected = [str(lab.folder / "data/train.csv"), str(lab.folder / "lib/own_library.py"), "use.flag"]
    assert counted(lab, result.id, {}) == expected


def test_an_experiment_that_was_continued_with_other_settings_is_no_answer(harness):
    config = harness.config("true", hparams={"lr": 1})
    harness("run", config)
    harness("experiment", "continue", 1, "--config", "max_restarts=3", "--follow")
    assert "already run as experiment 1" in harness("run", config)
    harness("experiment", "continue", 1, "--config", "hyperparameters.lr=2", "--follow")
    assert "Created experiment 2" in harness("run", config)


def test_an_edit_that_turns_out_to_matter_is_never_answered_with_the_old_result(harness):
    write(harness.code, {"tables.csv": "1\n"})
    waits = f"trap 'exit 0' TERM; until test -e {harness.folder}/go; do touch held; sleep 0.05; done"
    config = harness.config(f"{waits}; cat table$(echo s).c*")
    harness("experiment", "create", config, "--paused")
    harness("experiment", "activate", 1)
    wait_for((harness.working_folder() / "held").exists)
    write(harness.code, {"tables.csv": "1\n2\n"})
    run = harness.start("run", config)
    assert "Continuing experiment 1" in run.stdout.readline()
    (harness.folder / "go").touch()
    assert "it read tables.csv as that was before your edit" in run.communicate()[0]
    assert run.returncode == 1
    assert "The source (tables.csv) changed since experiment 1" in harness("run", config)
    assert "already run as experiment 2" in harness("run", config)
