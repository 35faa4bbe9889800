"""A lost or older database, and a moved or copied home, cost no checkpoint."""

import os
import shutil
import uuid

import pytest

from harness.service import control, deleting
from harness.service.connection import checked_store
from harness.service.queries import checkpoints, experiments
from tests.support.lab import Result, wait_for, warm_start
from tests.support.paths import SAMPLES

EVERY_TWO = {"min_checkpoint_period": {"batches": 2}, "min_validation_period": {"batches": 2}}
ON_A_SHARED_DISK = {"checkpoint_storage": {"type": "shared_fs", "host_path": "storage"}}


def reopened(lab, after=lambda: None):
    """Do something to the closed home, open it as a command would, and return what the user is told."""
    lab.store.close()
    after()
    lab.store = checked_store((said := []).append)
    return " ".join(said)


def back_up(lab):
    lab.store.execute("VACUUM INTO ?", str(backup := lab.folder / "backup.db"))
    return backup


def everything(lab):
    def without_times(value):
        if isinstance(value, dict):
            times = "created_at", "started_at", "ended_at"
            return {key: without_times(item) for key, item in value.items() if key not in times}
        return list(map(without_times, value)) if isinstance(value, list) else value

    store = lab.store
    details = [experiments.describe(store, each.id, with_metrics=True) for each in store.experiments()]
    trials = [trial for each in store.experiments() for trial in store.trials(each.id)]
    return without_times([details, [checkpoints.of_trials(store, [trial.id], True) for trial in trials]])


def test_a_lost_database_is_rebuilt_whole_and_its_experiments_go_on(lab):
    assert reopened(lab) == ""
    single = lab.run(batches=4, data={"kill_at": [3]}, max_restarts=1, **EVERY_TWO, **ON_A_SHARED_DISK)
    halving = {"name": "async_halving", "metric": "score", "max_trials": 3, "num_rungs": 2, "divisor": 2}
    lab.search("searched:Scored", 4, {"x": {"type": "double", "minval": 0, "maxval": 1}}, searcher=halving)
    lab.run("exit 3", expect="ERROR")
    control.pause(lab.store, waiting := lab.submit("true"))
    control.set_keys(lab.store, waiting, {"name": "never started"})
    lab.finish(waiting, expect="PAUSED")
    before = everything(lab)
    assert "rebuilt from the home's folders" in reopened(lab, lab.store.home.database.unlink)
    assert everything(lab) == before
    assert reopened(lab) == ""
    continued = lab.resume(single, "searcher.max_length.batches=6")
    continued.assert_equals(lab.run(batches=6, **EVERY_TWO))


@pytest.mark.parametrize("when", ["between attempts", "during an attempt"])
def test_an_older_database_catches_up_and_deletes_nothing(lab, when):
    reopened(lab)
    experiment_id = lab.submit(batches=4, **EVERY_TWO)
    lab.until(lab.store.running_attempts) if when == "during an attempt" else lab.finish(experiment_id)
    backup = back_up(lab)
    lab.resume(lab.finish(experiment_id), "searcher.max_length.batches=8", "checkpoint_storage.save_trial_latest=9")
    lab.run("true")
    before = everything(lab)
    assert "for experiments 1, 2" in reopened(lab, lambda: shutil.copy(backup, lab.store.home.database))
    lab.finish(experiment_id)
    assert everything(lab) == before


def test_a_home_of_the_first_release_is_rebuilt_from_its_attempts(lab, monkeypatch):
    monkeypatch.setenv("HARNESS_HOME", str(home := shutil.copytree(SAMPLES / "home-3", lab.folder / "old")))
    assert "for experiments 1, 2, 3" in reopened(lab, (home / "harness.db").unlink)
    stored = lab.finish(1)
    assert (stored.final.is_relative_to(home), [batches for batches, _ in stored.history()]) == (True, [4, 5])
    control.activate(lab.store, 2)
    lab.finish(2)
    assert sorted(result.trial["batches"] for result in lab.results(2)) == [2, 2, 6]


def test_a_checkpoint_that_no_record_knows_is_left_alone(lab):
    first = lab.run(batches=2)
    stranger = shutil.copytree(first.final, first.final.with_name(str(uuid.uuid4())))
    (unfinished := first.final.with_name(f"{uuid.uuid4()}.partial")).mkdir()
    continued = lab.resume(first, "searcher.max_length.batches=4")
    assert (stranger.exists(), unfinished.exists()) == (True, False)
    assert f"The database does not know the checkpoint {stranger}, which is left alone." in continued.log


def test_a_backup_of_the_whole_home_leaves_later_checkpoints_alone(lab):
    reopened(lab)
    first, home = lab.run(batches=2, **ON_A_SHARED_DISK), lab.store.home.root
    reopened(lab, lambda: shutil.copytree(home, lab.folder / "backup"))
    finished = lab.resume(first, "searcher.max_length.batches=6", "checkpoint_storage.save_trial_latest=2").final
    reopened(lab, lambda: (shutil.rmtree(home), (lab.folder / "backup").rename(home)))
    again = lab.resume(first, "searcher.max_length.batches=4")
    assert f"The database does not know the checkpoint {finished}, which is left alone." in again.log
    assert finished.exists()


def link_all_but_the_database(source, target):
    (shutil.copy2 if "harness.db" in source else os.link)(source, target)


@pytest.mark.parametrize("copy_file", [shutil.copy2, link_all_but_the_database])
def test_a_copied_home_leaves_the_shared_storage_alone(lab, monkeypatch, copy_file):
    reopened(lab)
    original = lab.run(batches=4, **EVERY_TWO, **ON_A_SHARED_DISK)
    theirs, home = sorted((folder := original.final.parent).iterdir()), lab.store.home.root
    monkeypatch.setenv("HARNESS_HOME", str(lab.folder / "copy"))
    said = reopened(lab, lambda: shutil.copytree(home, lab.folder / "copy", copy_function=copy_file))
    assert f"This home is a copy of {home}" in said
    continued = lab.resume(original, "searcher.max_length.batches=8", "checkpoint_storage.save_trial_best=0")
    assert [each["batches"] for each in continued.checkpoints if each["state"] == "COMPLETED"] == [8]
    (note,) = deleting.delete_experiment(lab.store, original.id)
    assert note.startswith(f"{folder.parent} is left alone")
    assert (sorted(folder.iterdir()), continued.final.exists()) == (theirs, False)


def test_a_moved_home_keeps_its_storage_and_finds_its_own_checkpoints(lab, monkeypatch):
    reopened(lab)
    outside, inside = lab.run(batches=2, **ON_A_SHARED_DISK), lab.run(batches=2)
    control.pause(lab.store, waiting := lab.submit(batches=2, start=warm_start(inside.final)))
    home = lab.store.home.root
    monkeypatch.setenv("HARNESS_HOME", str(lab.folder / "moved"))
    assert reopened(lab, lambda: home.rename(lab.folder / "moved")) == ""
    control.activate(lab.store, waiting)
    assert f"from {Result(lab, inside.id).final}" in lab.finish(waiting).log
    assert deleting.delete_experiment(lab.store, outside.id) == []
    assert not outside.final.exists()


def test_a_database_that_is_lost_under_a_running_trial(harness):
    harness(
        "experiment", "create", harness.config(f"touch held; until test -e {harness.folder}/go; do sleep 0.05; done")
    )
    wait_for((harness.working_folder() / "held").exists)
    for file in harness.home.glob("harness.db*"):
        file.unlink()
    assert "has been rebuilt" in harness("experiment", "activate", 1)
    (harness.folder / "go").touch()
    harness("experiment", "wait", 1)
    assert harness.trial()["attempts"] == 1
