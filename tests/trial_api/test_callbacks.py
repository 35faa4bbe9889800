import pytest

VALIDATION = ["on_validation_start", "on_validation_epoch_start", "on_validation_epoch_end", "on_validation_end"]
CHECKPOINT = ["on_checkpoint_save_start", "on_checkpoint_end", "on_checkpoint_write_end", "on_checkpoint_upload_end"]
REPORT = "on_training_workload_end"


def test_hook_order_across_a_pause(lab):
    keys = {"min_validation_period": {"batches": 4}, "perform_initial_validation": True, "checkpoint_policy": "none"}
    hooks = lab.run("contract:Recorded", 7, data={"pause_at": [6]}, **keys).journal("hook")
    assert [hook for name, hook, *_ in hooks if name == "a"] == [
        *("on_trial_startup", "on_training_start", *VALIDATION),
        *("on_training_epoch_start", REPORT, *VALIDATION, "on_training_epoch_end", "on_training_epoch_start"),
        *(*CHECKPOINT, "on_trial_shutdown"),
        *("on_trial_startup", "on_checkpoint_load_start", "on_training_start"),
        *(REPORT, *VALIDATION, *CHECKPOINT, "on_trial_shutdown"),
    ]
    assert [numbers for name, hook, numbers, _ in hooks if hook == "on_trial_startup"] == [[0], [0], [6], [6]]
    keywords = {hook: names for _, hook, _, names in hooks if names}
    assert keywords == {REPORT: ["avg_metrics", "batch_metrics"], "on_checkpoint_upload_end": ["uuid"]}
    assert [name for name, *_ in hooks[:2] + hooks[-2:]] == ["a", "b", "b", "a"]


def test_shutdown_runs_after_an_exception(lab):
    hooks = lab.run("contract:Recorded", data={"raise_at": 2}, expect="ERROR").journal("hook")
    assert [hook[:2] for hook in hooks[-2:]] == [["b", "on_trial_shutdown"], ["a", "on_trial_shutdown"]]


@pytest.mark.oldest_torch
def test_checkpoint_hooks_get_determineds_shape_and_their_edits_count(lab):
    keys = {"min_checkpoint_period": {"batches": 1}, "min_validation_period": {"batches": 2}}
    result = lab.resume(lab.run("contract:Edited", 2, **keys), "searcher.max_length.batches=3")
    assert result.journal("keys")[0] == [
        *("callbacks", "lr_schedulers_state_dict", "models_state_dict", "optimizers_state_dict", "rng_state")
    ]
    assert result.journal("optimizer")[0] == [0]
    assert result.journal("weight") == [-1, -3, -3 * 10 - 2 * 3]
    assert result.journal("written") == [[1, 1], [2, 2], [3, 3]]
    assert result.journal("uploaded") == [checkpoint["uuid"] for checkpoint in result.checkpoints]
    assert (result.final / "notes.txt").read_text() == "mine"
    assert ["old-style hook"] in result.journal()
    assert "unused" not in result.log
