import math
import time
from types import SimpleNamespace

import pytest

from harness.config.loading import config_from
from harness.protocol.faults import RestartState
from harness.training.state.saving.safety_timer import (
    LASTING,
    QUICK,
    SLOW,
    SafetyTimer,
    automatic_period,
    has_a_backlog,
)
from tests.support.lab import make_config

MB, GB = 10**6, 10**9
AUTOMATIC = {"runtime": {"safety_checkpoint_seconds": None}}


@pytest.mark.parametrize(
    ("cost", "size", "periods"),
    [
        (0.001, 10 * MB, (2, 10, 120)),
        (0.05, 10 * MB, (5, 10, 120)),
        (0.05, 160 * MB, (10, 80, 120)),
        (0.3, GB, (62.5, 120, 120)),
        (3, 10 * GB, (300, 300, 300)),
    ],
)
def test_the_period_follows_the_cost_and_spares_the_disk(cost, size, periods):
    assert [automatic_period(cost, size, pace) for pace in (QUICK, LASTING, SLOW)] == pytest.approx(periods)


@pytest.mark.parametrize(
    ("changes", "hours", "period"),
    [
        ({}, 0.9, 2),
        ({}, 1.1, 10),
        ({"searcher": {"name": "random", "max_trials": 2}}, 0, 10),
        ({"calls_hooks": True}, 0, 120),
        ({"upload_to": "s3://bucket"}, 0, 120),
        ({"trial_id": 0}, 0, 120),
        ({"undeleted": 50}, 0, 2),
        ({"undeleted": 51}, 0, 120),
    ],
    ids=str,
)
def test_what_slows_the_pace(monkeypatch, tmp_path, changes, hours, period):
    config = config_from(make_config(searcher=changes.get("searcher", {}), **AUTOMATIC))
    spec = SimpleNamespace(**{"upload_to": None, "trial_id": 1} | changes, config=config, restart_state=RestartState())
    monkeypatch.setattr(time, "monotonic", lambda: 0)
    timer = SafetyTimer(spec, changes.get("calls_hooks", False))
    monkeypatch.setattr(time, "monotonic", lambda: 3600 * hours)
    with timer.saving():
        pass
    for number in range(changes.get("undeleted", 0)):
        (tmp_path / str(number)).mkdir()
    timer.has_a_backlog = has_a_backlog(tmp_path)
    assert math.isclose(timer.seconds_until_due(), period)


def test_a_costly_first_save_does_not_set_the_period(monkeypatch):
    spec = SimpleNamespace(upload_to=None, trial_id=1, config=config_from(make_config(**AUTOMATIC)))
    spec.restart_state, clock = RestartState(), [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    timer, periods = SafetyTimer(spec, calls_hooks=False), []
    for _ in range(2):
        with timer.saving():
            clock[0] += 1
        periods.append(timer.seconds_until_due())
    assert periods == pytest.approx([10, 100])


def test_a_small_trial_is_saved_within_seconds_unless_it_has_a_hook(lab):
    keys = {"data": {"sleep": 0.25}, **AUTOMATIC}
    lab.write("hooked.py", HOOKED)
    hooked = lab.submit("hooked:Hooked", **keys)
    plain = lab.run(**keys)
    assert plain.saved_at("safety")
    assert not lab.results(hooked)[0].saved_at("safety")
    assert plain.learned() == lab.results(hooked)[0].learned()


HOOKED = """
from noisy import Epochs, Noisy


class Uploads(Epochs):
    def on_checkpoint_write_end(self, checkpoint_dir):
        pass


class Hooked(Noisy):
    def build_callbacks(self):
        return {"epochs": Uploads()}
"""
