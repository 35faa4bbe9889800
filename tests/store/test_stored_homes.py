"""Homes that earlier releases stored."""

import contextlib
import json
import shutil
import sqlite3

import pytest

import harness
from harness.service import control
from harness.service.connection import checked_store
from harness.store import schema
from harness.store.home import Home
from harness.store.store import Store
from tests.support.lab import Result, saved_state
from tests.support.paths import SAMPLES


@pytest.mark.parametrize("version", range(schema.FIRST_VERSION, schema.VERSION + 1))
def test_a_stored_home_opens_where_it_is_moved_and_its_experiment_continues(lab, version, monkeypatch):
    home = shutil.copytree(SAMPLES / f"home-{version}", lab.folder / "moved")
    monkeypatch.setenv("HARNESS_HOME", str(home))
    lab.store = Store(Home.open())
    stored = Result(lab, 1)
    assert (stored.state, [batches for batches, _ in stored.history()]) == ("COMPLETED", [4, 5])
    trial = harness.load_trial(stored.final)
    loss = trial.evaluate_batch(*trial.build_validation_data_loader())["loss"].item()
    assert loss == pytest.approx(stored.trial["best_validation"]["value"])

    continued = lab.resume(stored, "searcher.max_length.batches=12")
    shutil.copy(stored.code / "sample.py", lab.code)
    straight = lab.run("sample:Sample", optimizations={"aggregation_frequency": 2})
    assert len(continued.history()) == 3
    for ours, theirs in zip(continued.trial["metrics"]["training"], straight.trial["metrics"]["training"], strict=True):
        assert ours["metrics"] == pytest.approx(theirs["metrics"], rel=1e-5)  # the sample is from another machine


def test_a_stored_search_goes_on_from_its_rung(lab, monkeypatch):
    monkeypatch.setenv("HARNESS_HOME", str(shutil.copytree(SAMPLES / "home-3", lab.folder / "moved")))
    lab.store = Store(Home.open())
    assert [result.trial["batches"] for result in lab.results(2)] == [2]
    control.activate(lab.store, 2)
    lab.finish(2)
    assert sorted(result.trial["batches"] for result in lab.results(2)) == [2, 2, 6]


def test_a_stored_script_goes_on_from_its_own_checkpoint(lab, monkeypatch):
    monkeypatch.setenv("HARNESS_HOME", str(shutil.copytree(SAMPLES / "home-3", lab.folder / "moved")))
    lab.store = Store(Home.open())
    assert (lab.resume(Result(lab, 3)).final / "steps").read_text() == "6"


@pytest.mark.parametrize("has_its_database", [True, False])
def test_a_stored_working_folder_is_kept_with_or_without_the_database(lab, monkeypatch, has_its_database):
    monkeypatch.setenv("HARNESS_HOME", str(home := shutil.copytree(SAMPLES / "home-4", lab.folder / "moved")))
    if not has_its_database:
        (home / "harness.db").unlink()
    lab.store = checked_store()
    assert [experiment.state for experiment in map(lab.store.experiment, (1, 2, 3))] == [
        "COMPLETED",
        "PAUSED",
        "COMPLETED",
    ]
    assert (lab.resume(Result(lab, 4)).working_folder / "runs").read_text() == "run\nrun\n"


def test_a_paused_trial_and_a_half_finished_search_end_on_the_bits_of_the_first_release(lab, monkeypatch):
    monkeypatch.setenv("HARNESS_HOME", str(home := shutil.copytree(SAMPLES / "home-3-paused", lab.folder / "moved")))
    lab.store = checked_store()
    assert [[result.trial["batches"] for result in lab.results(number)] for number in (1, 2)] == [[3], [4, 6]]
    for number, undisturbed in json.loads((home / "undisturbed.json").read_text()).items():
        control.activate(lab.store, int(number))
        for result, expected in zip(lab.results(lab.finish(int(number)).id), undisturbed, strict=True):
            state = saved_state(result.final)
            assert {name: state[f"{name} tensor"][1] for name in expected["checksums"]} == expected["checksums"]
            assert result.trial["metrics"] == expected["metrics"]


def test_what_version_3_kept_in_files_and_strings_becomes_records(tmp_path):
    home = Home(shutil.copytree(SAMPLES / "home-3-paused", tmp_path / "home"))
    with contextlib.closing(sqlite3.connect(home.database)) as database, database:
        database.execute("UPDATE attempts SET slot = 'gpu/0/1,gpu/0/2' WHERE trial_id = 2")
        database.execute("UPDATE attempts SET slot = NULL WHERE trial_id = 3")
        database.execute("UPDATE experiments SET launch = json_set(launch, '$.is_on_slurm', true) WHERE id = 2")
    (home.attempt(2, 3, 1).path / "job").mkdir()
    store = Store(home)
    found = [(each.is_archived, each.launch.executor) for each in store.experiments()]
    assert found == [(False, "local"), (False, "slurm"), (True, "local")]
    attempts = [(store.attempts(trial)[0].slots, store.attempts(trial)[0].executor) for trial in (1, 2, 3)]
    assert attempts == [(["cpu/0"], "local"), (["gpu/0/1", "gpu/0/2"], "local"), ([], "slurm")]
    assert [store.trial(number).parent_id for number in (1, 4)] == [None, 1]


def test_a_home_from_a_later_release_is_refused(tmp_path):
    sqlite3.connect(tmp_path / "harness.db").execute("PRAGMA user_version = 99")
    with pytest.raises(harness.HarnessError, match="schema version 99"):
        Store(Home(tmp_path))
