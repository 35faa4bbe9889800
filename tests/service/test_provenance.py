import importlib.metadata
import json
import subprocess
import sys

import pytest

from harness.checkpoint.restore.opening import open_checkpoint
from harness.service import control
from harness.service.queries import checkpoints, experiments
from harness.service.queries.comparing import diff
from harness.service.submit.new_version import NewCode
from harness.snapshots.code_folder import CodeFolder
from harness.snapshots.provenance import git_state
from tests.support.lab import copy_trials_named_in, warm_start


@pytest.fixture
def git(lab):
    def run(*arguments):
        command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.org", *arguments]
        return subprocess.check_output(command, cwd=lab.code, text=True).strip()

    def commit():
        run("add", ".")
        run("commit", "--quiet", "--message", "Train")
        return run("rev-parse", "HEAD")

    run("init", "--quiet", "--initial-branch", "main")
    copy_trials_named_in("noisy", lab.code)
    run.commit = commit
    return run


def test_a_tree_is_dirty_if_its_commit_does_not_give_its_code(lab, git):
    def state():
        return git_state(CodeFolder(lab.code, set(), [], []))

    assert state() is None
    commit = git.commit()
    (lab.code / "output.log").touch()
    assert state().model_dump() == {"commit": commit, "branch": "main", "dirty": False}
    (lab.code / "helper.py").touch()
    assert state().dirty
    git.commit()
    git("checkout", "--quiet", "--detach")
    (lab.code / "output.log").write_text("now tracked")
    assert (state().branch, state().dirty) == (None, True)


def test_each_checkpoint_names_the_commit_that_made_it_and_each_trial_its_source(lab, git, monkeypatch):
    secret = "environment.environment_variables=[TOKEN=first-secret]"
    monkeypatch.setattr(
        sys, "argv", ["/bin/harness", "run", "--config", secret, "--", "x", "--hub-token", "second-secret"]
    )
    commits = [git.commit()]
    first = lab.run(batches=2, checkpoint_storage={"save_trial_latest": 2})
    lab.write("later.py", "")
    commits.append(git.commit())
    control.continue_(lab.store, first.id, ["searcher.max_length.batches=4"], code=NewCode(lab.code))
    result = lab.finish(first.id)
    for checkpoint, commit in zip(result.checkpoints, commits, strict=True):
        assert checkpoints.report(lab.store, checkpoint["uuid"])["git"]["commit"] == commit
        assert open_checkpoint(lab.store.home.root / checkpoint["path"]).manifest.trial.git.commit == commit
    details = experiments.report(lab.store, first.id)
    assert [each["git"]["commit"] for each in details["code_versions"]] == commits
    assert details["provenance"]["packages"]["torch"] == importlib.metadata.version("torch")
    assert details["provenance"]["command"].startswith("harness run --config ")
    assert "-secret" not in "".join(file.read_text() for file in lab.store.home.root.rglob("provenance.json"))
    source = lab.run(batches=1, start=warm_start(result.final)).trial["source"]
    assert source == {"kind": "warm_start", "checkpoint": str(result.final), "trial_id": 1, "at_batch": None}


def test_a_diff_has_config_code_packages_and_results_and_no_secret(lab):
    def variables(token):
        return {"environment_variables": [f"API_TOKEN={token}"]}

    lab.write("gone.py", "")
    lab.write("train.py", "rate = 1\n")
    lab.write("login.py", "key = 'first-secret'\n")
    one = lab.run(batches=2, environment=variables("first-secret"))
    (lab.code / "gone.py").unlink()
    lab.write("train.py", "rate = 2\n")
    lab.write("login.py", "key = 'second-secret'\n")
    lab.write(".env", "third-secret")
    other = lab.run(batches=2, hparams={"width": 4}, environment=variables("second-secret"))
    file = lab.store.home.experiment(other.id) / "provenance.json"
    noted = json.loads(file.read_text())
    file.write_text(json.dumps(noted | {"packages": noted["packages"] | {"torch": "9.0"}}))

    found = diff.diff(lab.store, one.id, other.id)
    assert [each["name"] for each in found["config"]] == ["hyperparameters.width", "environment.environment_variables"]
    changed = {each["name"]: each for each in found["code"]}
    assert (changed["gone.py"]["change"], changed["login.py"]["change"]) == ("removed", "changed")
    assert "-rate = 1\n+rate = 2" in changed["train.py"]["patch"]
    assert found["packages"] == [{"name": "torch", "a": importlib.metadata.version("torch"), "b": "9.0"}]
    bests = [each.trial["best_validation"]["value"] for each in (one, other)]
    assert {"name": "best.loss", "a": bests[0], "b": bests[1]} in found["results"]
    assert "-secret" not in json.dumps(found)
    assert not any(diff.diff(lab.store, 1, 1)[key] for key in ("config", "git", "code", "packages", "results"))
