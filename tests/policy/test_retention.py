from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from harness.config.loading import config_from
from harness.policy.retention import expendable
from tests.support.lab import make_config

REASONS = ["safety", "safety", "safety", "period", "safety", "period", "period"]  # newest first


def kept(reasons, period=None, latest=1, size=1, **trials):
    """Return the places of the checkpoints that are kept, among some that were taken two seconds apart."""
    keys = {"checkpoint_storage": {"save_trial_latest": latest}, "runtime": {"safety_checkpoint_seconds": period}}
    times = [datetime.fromtimestamp(1000 - 2 * age, UTC).isoformat() for age in range(len(reasons))]
    saved = [
        SimpleNamespace(uuid=age, reason=why, batches=100 - age, trial_id=1, metrics=None, size=size, created_at=at)
        for age, (why, at) in enumerate(zip(reasons, times, strict=True))
    ]
    doomed = expendable(saved, config_from(make_config(**keys)), completed_trials=(), **trials)
    return [each.uuid for each in saved if each not in doomed]


@pytest.mark.parametrize(("period", "places"), [(None, [0, 1, 3, 5]), (60, [0, 1, 2])])
def test_automatic_safety_checkpoints_push_out_none_that_were_asked_for(period, places):
    assert kept(REASONS, period, latest=3) == places


@pytest.mark.parametrize(("size", "running", "count"), [(10**6, [1], 30), (2 * 10**8, [1], 5), (10**6, [], 2)])
def test_those_of_the_last_minute_stay_while_the_trial_runs_unless_they_are_large(size, running, count):
    assert kept(["safety"] * 40, size=size, running_trials=running) == list(range(count))
