"""Each trial has a copy of the code to itself, and reaches the originals only where the config links them."""

import os

import pytest
import torch

from harness.errors import InputError
from harness.service import control
from harness.snapshots import code_folder as code_folder
from harness.snapshots.code_folder import CodeFolder
from harness.snapshots.linked_paths import LinkedState
from harness.snapshots.working_folder import WorkingFolder
from tests.support.lab import warm_start

GRID = {"searcher": {"name": "grid"}, "hparams": {"x": {"type": "categorical", "vals": [1, 2, 3]}}}
REMEMBERS = """
import os, determined as det
x = int(open("last").read()) if os.path.exists("last") else det.get_cluster_info().trial.hparams["x"]
open("last", "w").write(str(x))
with det.core.init() as core:
    core.train.report_validation_metrics(1, {"loss": x})
"""


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_a_searchs_trials_do_not_see_each_others_files(lab):
    lab.write("remembers.py", REMEMBERS)
    results = lab.search("python remembers.py", resources={"max_slots": 1}, **GRID)
    assert [result.trial["best_validation"]["value"] for result in results] == [1, 2, 3]
    assert [contents(result.working_folder) for result in results] == [{"last": x} for x in "123"]


def test_no_write_by_a_relative_path_reaches_an_original(lab):
    large, outside = "x" * (3 << 20), lab.folder / "outside"
    write(lab.code, {"best.pt": large, ".cache/kept": "old", **{f"images/{n}": "old" for n in range(1001)}})
    write(outside, {"table": "old"})
    (lab.code / "shared").symlink_to(outside)
    (lab.code / "images/loop").symlink_to(lab.code)
    names = ["best.pt", ".cache/kept", "images/7", "shared/table", "images/loop/new"]
    result = lab.run(f"for name in {' '.join(names)}; do echo new > $name; done")
    assert [(lab.code / name).read_text() for name in names[:4]] == [large, "old", "old", "old"]
    assert not (lab.code / "new").exists()
    assert contents(result.working_folder) == dict.fromkeys([*names[:4], "new"], "new\n")


def test_what_a_trial_writes_changes_and_deletes_lasts_across_its_restarts(tmp_path):
    write(snapshot := tmp_path / "code", {"a": "1", "b": "1", "c": "1", "d/e": "1", "f": "2"})
    os.utime(snapshot / "f", ns=(0, (snapshot / "c").stat().st_mtime_ns))
    (tmp_path / "trial").mkdir()
    working = WorkingFolder(tmp_path / "trial")
    working.fill(snapshot)
    write(working.path, {"a": "2", "new": "2"})
    (working.path / "b").unlink()
    (working.path / "f").rename(working.path / "c")  # of the same size and time
    working.drop_unchanged()
    assert contents(working.path) == {"a": "2", "new": "2", "c": "2"}
    for _ in range(2):  # the second as after a kill, which drops nothing
        working.fill(snapshot)
        assert contents(working.path) == {"a": "2", "new": "2", "c": "2", "d/e": "1"}


def test_a_folder_over_the_budget_is_refused_by_its_large_paths(tmp_path):
    write(tmp_path, {"src/model.py": "", "notes.txt": "small"})
    for name, size in {"src/data/train/a.bin": 200 << 20, "weights.pt": 100 << 20}.items():
        write(tmp_path, {name: ""})
        os.truncate(tmp_path / name, size)
    with pytest.raises(InputError, match=r"300 MiB.*largest: src/data \(200 MiB\), weights.pt \(100 MiB\)\.") as error:
        CodeFolder(tmp_path, ())
    assert 'linked_paths: ["src/data", "weights.pt"]' in str(error.value)
    assert set(CodeFolder(tmp_path, (), linked=["src/data"]).files) == {"src/model.py", "notes.txt", "weights.pt"}
    with pytest.raises(InputError, match=r"names absent, and .* does not exist"):
        CodeFolder(tmp_path, (), linked=["src/data", "absent"])


def test_a_large_checkpoint_to_start_from_may_lie_beside_the_code(lab, monkeypatch):
    monkeypatch.setattr(code_folder, "MOST_BYTES", 1 << 20)
    torch.save({"weight": torch.ones(1 << 18)}, path := lab.code / "pretrained.pt")
    assert lab.run("test ! -e pretrained.pt", start=warm_start(path)).state == "COMPLETED"


def test_too_many_files_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(code_folder, "MOST_ENTRIES", 10)
    write(tmp_path, {"a.py": "", **{f"images/cats/{n}.png": "" for n in range(11)}})
    with pytest.raises(InputError, match=r"more than 10 files.*largest: images \(13 or more\)"):
        CodeFolder(tmp_path, ())


def test_a_changed_linked_file_stops_a_resume_until_it_is_accepted(lab):
    write(lab.code, {"data/train.txt": "old"})
    first = lab.run(batches=2, runtime={"linked_paths": ["./data/"]})
    assert (first.working_folder / "data").resolve() == lab.code / "data"
    write(lab.code, {"data/train.txt": "edited"})
    message = lab.resume(first, "searcher.max_length.batches=4", expect="ERROR").trial["message"]
    assert "data/train.txt. To go on with them as they are: harness experiment continue 1 --accept-changed" in message
    control.continue_(lab.store, first.id, [], accepts_changed_files=True)
    assert lab.finish(first.id).trial["batches"] == 4


def test_which_changes_under_a_linked_folder_count(tmp_path):
    write(tmp_path, {"a": "1", "deep/b": "1"})
    for name in ("a", "deep/b"):
        os.utime(tmp_path / name, (1000, 1000))
    state, never = LinkedState.of(tmp_path), float("inf")
    write(tmp_path, {"cache": "written by the trial"})
    assert state.changes(tmp_path, "data", idle_since=never) == []
    assert state.changes(tmp_path, "data", idle_since=2000) == ["data/cache"]
    (tmp_path / "cache").unlink()
    (tmp_path / "deep/b").unlink()
    assert state.changes(tmp_path, "data", idle_since=never) == ["data"]
