"""One experiment's slow or failing plan holds up no other."""

import errno
import sys

import pytest

from harness.scheduler.searches import sampler
from harness.scheduler.searches.history import SearchHistory
from harness.service import control
from tests.scheduler.test_searches import SCORED, UNIT, searcher
from tests.support.lab import Result

# Found before the real Optuna by the sampler's process, which then takes for ever or fails.
HANGS = "import pathlib, time; pathlib.Path(__file__).with_name('sampling').touch(); time.sleep(600)"
FAILS = "raise RuntimeError('out of ideas')"


def tpe_with(lab, monkeypatch, optuna):
    (libraries := lab.folder / "libraries").mkdir()
    (libraries / "optuna.py").write_text(optuna)
    monkeypatch.setenv("HARNESS_SLOTS", "1")
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(libraries))
        keys = searcher("tpe", max_trials=11, max_concurrent_trials=1) | {"resources": {"priority": 1}}
        return lab.submit(SCORED, 1, UNIT, **keys)


@pytest.mark.slow
def test_a_slow_sample_gives_up_its_slot_and_ends_with_its_experiment(lab, monkeypatch):
    monkeypatch.setattr(sampler, "_SECONDS_WITH_SLOTS_KEPT", 1)
    slow, other = tpe_with(lab, monkeypatch, HANGS), lab.submit([sys.executable, "-c", "pass"])

    def is_over():
        if lab.store.experiment(other).state == "COMPLETED" and (lab.folder / "libraries/sampling").exists():
            control.kill(lab.store, slow)
        return not lab.store.has_work()

    lab.until(is_over)
    assert (len(lab.store.trials(slow)), lab.store.experiment(slow).state) == (10, "CANCELED")


@pytest.mark.slow
def test_a_sample_that_fails_fails_its_trial(lab, monkeypatch):
    *drawn, guided = lab.results(lab.finish(tpe_with(lab, monkeypatch, FAILS)).id)
    assert ({each.trial["state"] for each in drawn}, guided.trial["state"]) == ({"COMPLETED"}, "ERROR")
    assert "could not sample this trial: RuntimeError: out of ideas" in guided.trial["message"]


def test_a_plan_that_fails_fails_only_its_experiment(lab, monkeypatch):
    progress = SearchHistory.progress
    monkeypatch.setattr(SearchHistory, "progress", lambda self, each: progress(self, each) if each.id == 2 else 1 / 0)
    lab.submit("true")
    lab.run("true")
    failed = Result(lab, 1)
    assert (failed.state, "ZeroDivisionError" in failed.trial["message"]) == ("ERROR", True)


def test_a_passing_disk_error_in_a_plan_fails_nothing(lab, monkeypatch):
    progress, errors = SearchHistory.progress, [OSError(errno.ESTALE, "Stale file handle")] * 2

    def stale_at_first(self, experiment):
        if errors:
            raise errors.pop()
        return progress(self, experiment)

    monkeypatch.setattr(SearchHistory, "progress", stale_at_first)
    assert (lab.run("true").trial["attempts"], errors) == (1, [])
