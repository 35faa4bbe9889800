import pytest

from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.events import CheckpointSaved, Ended, MetricsReported
from tests.support.lab import wait_for
from tests.support.paths import ROOT

FINETUNE = ROOT / "examples/finetune_lm/fsdp.yaml"
SHORTER = [f"--config={each}" for each in ("searcher.max_length.batches=10", "hyperparameters.sequence_length=32")]

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def curve(trial, group="training", name="loss"):
    return {row["batches"]: row["metrics"][name] for row in trial["metrics"][group]}


def test_a_language_model_is_killed_on_two_ranks_and_goes_on_on_one(harness):
    harness.environment["THP_MEM_ALLOC_ENABLE"] = "1"  # or half of the time goes to faulting in large tensors' pages
    harness("experiment", "create", FINETUNE, *SHORTER, "--config=min_checkpoint_period.batches=4")
    attempt = AttemptFolder(harness.experiment_folder() / "trial-1/attempt-1")

    def is_past_a_checkpoint():
        """Read the events, since a command for each look would take a core from the two ranks."""
        events = attempt.read_events(0)[0]
        assert not any(isinstance(event, Ended) for event in events), harness("trial", "logs", 1)
        is_past = any(isinstance(event, MetricsReported) and event.batches == 6 for event in events)
        return is_past and any(isinstance(event, CheckpointSaved) for event in events)

    wait_for(is_past_a_checkpoint, seconds=900)
    harness("experiment", "kill", 1)
    harness("experiment", "continue", 1, "--config", "resources.slots_per_trial=1")
    harness("experiment", "wait", 1)
    assert "The number of ranks was 2 and is now 1" in harness("trial", "logs", 1)
    harness("run", FINETUNE, *SHORTER, "--fresh", "--config=resources.slots_per_trial=1")

    moved, straight = harness.trial(1), harness.trial(2)
    assert list(curve(moved)) == [2, 4, 6, 8, 10]
    assert curve(moved) == pytest.approx(curve(straight), abs=1e-3)
    before, after = curve(moved, "validation", "perplexity").values()
    assert after < 0.8 * before
