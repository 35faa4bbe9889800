from types import SimpleNamespace

import pytest

from harness.config.loading import config_from
from harness.policy.retention import expendable
from tests.support.lab import make_config

REASONS = ["safety", "safety", "safety", "period", "safety", "period", "period"]  # newest first


@pytest.mark.parametrize(("seconds", "kept"), [(None, [0, 1, 3, 5]), (60, [0, 1, 2])])
def test_automatic_safety_checkpoints_push_out_none_that_were_asked_for(seconds, kept):
    keys = {"checkpoint_storage": {"save_trial_latest": 3}, "runtime": {"safety_checkpoint_seconds": seconds}}
    saved = [
        SimpleNamespace(uuid=age, reason=reason, batches=100 - age, trial_id=1, metrics=None)
        for age, reason in enumerate(REASONS)
    ]
    doomed = expendable(saved, config_from(make_config(**keys)), completed_trials=())
    assert [each.uuid for each in saved if each not in doomed] == kept
