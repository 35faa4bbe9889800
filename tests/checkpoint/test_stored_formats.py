import shutil
import sqlite3

import pytest

import harness
from harness.checkpoint.format.manifest import FORMAT_VERSION
from harness.service import control
from harness.service.connection import checked_store
from harness.store import schema
from harness.store.home import Home
from harness.store.store import Store
from tests.checkpoint.test_format import EVERYTHING, exactly, read
from tests.support.lab import Result, resume_from
from tests.support.layouts import assert_close, assert_same_bits, on
from tests.support.paths import SAMPLES


@pytest.mark.oldest_torch
def test_every_kind_of_value_in_each_format():
    for version in range(1, FORMAT_VERSION + 1):
        assert exactly(read(SAMPLES / f"values-{version}")) == exactly(EVERYTHING)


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


@pytest.mark.oldest_torch
def test_a_stored_checkpoint_of_two_ranks_continues(lab):
    shutil.copy(SAMPLES / "home-3/experiments/1/code/sample.py", lab.code)
    keys = on(2, "fsdp", {"global_batch_size": 4}, fsdp_blocks=None) | {"optimizations": {"aggregation_frequency": 2}}
    assert_close(
        lab.run("sample:Sample", start=resume_from(SAMPLES / "ranks-1"), **keys), lab.run("sample:Sample", **keys)
    )


@pytest.mark.oldest_torch
def test_a_stored_checkpoint_of_an_xla_mesh_continues_on_plain_torch(lab):
    shutil.copy(SAMPLES / "home-3/experiments/1/code/sample.py", lab.code)
    keys = {"start": resume_from(SAMPLES / "mesh-1"), "optimizations": {"aggregation_frequency": 2}}
    assert_same_bits(lab.run("sample:Sample", 5, **keys).final, SAMPLES / "mesh-1")
    assert "rng/xla_rng_state" in lab.run("sample:Sample", 8, **keys).log


def test_a_home_from_a_later_release_is_refused(tmp_path):
    sqlite3.connect(tmp_path / "harness.db").execute("PRAGMA user_version = 99")
    with pytest.raises(harness.HarnessError, match="schema version 99"):
        Store(Home(tmp_path))
