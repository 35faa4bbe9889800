import os

from harness.scheduler.code_snapshot import CodeFolder, SnapshotFolder, source_digest


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)


def test_code_is_copied_and_bulk_is_linked(tmp_path):
    root = tmp_path / "project"
    write(root, {"a.py": "1", "pkg/b.py": "2", "vocab.txt": "3", "data/large.bin": "x" * 2_000_000, ".git/HEAD": ""})
    write(root, {f"images/{n}.png": "" for n in range(1001)} | {"env/pyvenv.cfg": "", "env/lib.py": ""})
    write(tmp_path, {"outside/c.py": "4"})
    (root / "shared").symlink_to(tmp_path / "outside")
    (root / "pkg/loop").symlink_to(root)
    (root / "dangling").symlink_to("nowhere")
    (root / "outputs").mkdir()
    os.mkfifo(root / "pipe")
    snapshot = SnapshotFolder(tmp_path / "snapshot")
    CodeFolder(root, excluded=()).write(snapshot, secrets=())
    found = [
        os.path.relpath(f"{parent}/{name}", snapshot.code) for parent, a, b in os.walk(snapshot.code) for name in a + b
    ]
    linked = {name for name in found if (snapshot.code / name).is_symlink()}
    assert linked == {"data/large.bin", "images", "env", "pkg/loop"}
    assert set(found) - linked == {"a.py", "pkg", "pkg/b.py", "vocab.txt", "data", "shared", "shared/c.py", "outputs"}


def test_only_source_counts_as_a_change(tmp_path):
    def digest(files):
        write(tmp_path, files)
        return source_digest(CodeFolder(tmp_path, excluded=()).digests)

    first = digest({"a.py": "1"})
    assert digest({"train.log": "x", "other.yaml": "", "__pycache__/a.py": "", ".#a.py": ""}) == first
    assert len({first, digest({"a.py": "2"}), digest({"pkg/b.py": ""})}) == 3


def test_code_beside_bulk_is_still_copied_and_found_through_pythonpath(lab, monkeypatch):
    write(lab.code, {f"src/assets/{n}.png": "" for n in range(1001)} | {"src/project/models/net.py": ""})
    monkeypatch.chdir(lab.code)
    monkeypatch.setenv("PYTHONPATH", "src")
    lab.write(
        "probe.py", "import os\nfrom noisy import Noisy, note\nnote('path', os.environ['PYTHONPATH'].split(':')[-1])"
    )
    result = lab.run("probe:Noisy")
    assert result.journal("path") == [str(result.code / "src")]
    assert (result.code / "src/project/models/net.py").resolve().is_relative_to(result.code)
    assert (result.code / "src/assets").is_symlink()


def test_later_edits_do_not_reach_a_trial(lab):
    experiment_id = lab.submit(data={"pause_at": [3]})
    lab.write("noisy.py", "raise SystemExit")
    assert lab.finish(experiment_id).trial["batches"] == 12


def test_checkpoint_storage_inside_the_code_is_left_out(lab):
    before = {entry.name for entry in lab.code.iterdir()}
    for folder in ("code/saved", "code/saved", "code"):
        result = lab.run(checkpoint_storage={"type": "shared_fs", "host_path": folder})
        assert result.final.is_relative_to(lab.folder / folder)
    snapshot = lab.run().code
    assert not list(snapshot.rglob("manifest.json"))
    assert {entry.name for entry in snapshot.iterdir() if entry.suffix == ".py"} == before
