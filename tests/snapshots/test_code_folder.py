import itertools
import os
import venv

import pytest

from harness.config.loading import config_from
from harness.snapshots.code_folder import CodeFolder
from harness.snapshots.snapshot import SnapshotFolder
from tests.snapshots.test_working_folder import write
from tests.support.lab import make_config


def test_what_is_copied_what_is_linked_and_what_is_left_out(tmp_path):
    root = tmp_path / "project"
    write(root, {"a.py": "1", "pkg/b.py": "2", "vocab.txt": "3", "data/large.bin": "x" * 2_000_000, ".git/HEAD": ""})
    write(root, {"env/pyvenv.cfg": "", "env/lib/a.py": "", "env/runs/best.pt": "", "__pycache__/a.pyc": ""})
    write(root, {"conda/conda-meta/history": "", "conda/best.pt": ""})
    write(tmp_path, {"outside/c.py": "4"})
    (root / "shared").symlink_to(tmp_path / "outside")
    (root / "pkg/loop").symlink_to(root)
    (root / "dangling").symlink_to("nowhere")
    (root / "outputs").mkdir()
    os.mkfifo(root / "pipe")
    code = CodeFolder(root, excluded=())
    installed = {name: str(root / name) for name in ("env/lib", "conda/conda-meta")}
    assert {name: str(target) for name, target in code.links.items()} == installed | {"pkg/loop": ".."}
    in_environments = {"env/pyvenv.cfg", "env/runs/best.pt", "conda/best.pt"}
    assert set(code.files) == {"a.py", "pkg/b.py", "vocab.txt", "data/large.bin", "shared/c.py", *in_environments}
    assert set(code.folders) == {"pkg", "data", "shared", "outputs", "env", "env/runs", "conda"}


def test_a_virtual_environment_in_the_code_runs_and_the_files_in_its_folder_stay_as_they_are(lab):
    venv.create(lab.code / "env", symlinks=True)
    (next(lab.code.glob("env/lib/*/site-packages")) / "installed.py").write_text(
        "open('env/best.pt', 'w').write('new')"
    )
    lab.write("env/best.pt", "old")
    result = lab.run("env/bin/python -m installed")
    assert [(folder / "env/best.pt").read_text() for folder in (lab.code, result.working_folder)] == ["old", "new"]


def test_pythonpath_leads_into_the_trials_own_copy(lab, monkeypatch):
    write(lab.code, {"src/project/models/net.py": ""})
    monkeypatch.chdir(lab.code)
    monkeypatch.setenv("PYTHONPATH", "src")
    lab.write("probe.py", "from project.models import net\nfrom noisy import Noisy, note\nnote('path', net.__file__)")
    result = lab.run("probe:Noisy")
    assert result.journal("path") == [str(result.working_folder / "src/project/models/net.py")]


def test_later_edits_do_not_reach_a_trial(lab):
    experiment_id = lab.submit(data={"pause_at": [3]})
    lab.write("noisy.py", "raise SystemExit")
    assert lab.finish(experiment_id).trial["batches"] == 12


def test_checkpoint_storage_inside_the_code_is_left_out(lab):
    for folder in ("code/saved", "code/saved", "code"):
        result = lab.run(checkpoint_storage={"type": "shared_fs", "host_path": folder})
        assert result.final.is_relative_to(lab.folder / folder)
    snapshot = lab.run().code
    assert not list(snapshot.rglob("manifest.json"))
    assert {entry.name for entry in snapshot.iterdir() if entry.suffix == ".py"} == {"noisy.py"}


@pytest.mark.parametrize("place", ["project", "outside"])
def test_folders_that_link_to_each_other_are_copied_once(tmp_path, place):
    write(tmp_path, {"project/a.py": "", **{f"{place}/run{one}/number": str(one) for one in range(12)}})
    for one, other in itertools.permutations(range(12), 2):
        (tmp_path / place / f"run{one}/to{other}").symlink_to(f"../run{other}")
    (tmp_path / "project/first").symlink_to(tmp_path / place / "run0")
    snapshot, code = SnapshotFolder(tmp_path / "snapshot"), CodeFolder(tmp_path / "project", excluded=())
    snapshot.write(code, config_from(make_config()))
    reached = snapshot.code / "first/to7/to3/to7/to11/number"
    assert (len(code.files), reached.read_text(), reached.resolve().is_relative_to(snapshot.code)) == (13, "11", True)
