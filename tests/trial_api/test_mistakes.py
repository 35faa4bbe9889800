import pytest

from tests.support.lab import copy_trials_named_in


@pytest.mark.parametrize(
    ("mistake", "keys", "message"),
    [
        ("hparam", {}, "no hyperparameter 'absent' (the config has: global_batch_size, mistake)"),
        ("early", {}, "current_train_batch() was called before the first batch"),
        ("late scaler", {}, "wrap_scaler() was called after wrap_model()"),
        ("stateless", {}, "wrap_state('thing') was given a list"),
        ("twice", {}, "the name 'thing' twice"),
        ("plateau", {}, "Wrap it with MANUAL_STEP"),
        ("unnamed reducer", {}, "name=None returned a int"),
        ("clashing reducer", {}, "['loss'], which is already a metric"),
        ("typo", {}, "no attribute 'wrap_modle'"),
        ("no optimizer", {}, "wraps no optimizer"),
        ("late wrap", {}, "wrap_state() was called after training began"),
        ("keeps gradients", {"optimizations": {"aggregation_frequency": 2}}, "auto_zero_grads=False cannot"),
        ("unwrapped optimizer", {}, "Adam that is not wrapped"),
        ("direct step", {"runtime": {"precision": "fp16"}}, "optimizer.step() was called directly"),
        ("direct backward", {"runtime": {"precision": "fp16"}}, "Call context.backward(loss)"),
        ("two steps", {"runtime": {"precision": "fp16"}}, "each optimizer one step in a batch"),
        ("no metrics", {}, "train_batch returned a NoneType"),
        ("uneven metrics", {}, "Return the same metrics for every batch"),
        ("unsavable", {}, "callbacks/mine/function cannot be saved"),
        ("none", {"searcher": {"metric": "los"}}, "continue 1 --config searcher.metric=loss"),
    ],
)
def test_a_mistake_that_can_only_repeat_fails_at_once(lab, mistake, keys, message):
    failed = lab.run("contract:Misbehaving", hparams={"mistake": mistake}, max_restarts=3, expect="ERROR", **keys)
    assert message in failed.trial["message"]
    assert failed.trial["attempts"] == 1


@pytest.mark.parametrize(
    ("entrypoint", "message"),
    [
        ("contract:Absent", "contract has no Absent. Its trials are: Noisy, OneWeight"),
        ("contrcat:OneWeight", "there is no contrcat.py. Did you mean contract?"),
        ("contract:Editor", "Editor is no trial_api.PyTorchTrial"),
        ("contract:Unfinished", "lacks build_training_data_loader, build_validation_data_loader, train_batch"),
        ("contract:BothEvaluations", "exactly one of evaluate_batch and evaluate_full_dataset"),
    ],
)
def test_a_wrong_entrypoint_needs_no_traceback(lab, entrypoint, message):
    copy_trials_named_in("contract", lab.code)
    failed = lab.run(entrypoint, max_restarts=3, expect="ERROR")
    assert message in failed.trial["message"]
    assert (failed.trial["attempts"], "Traceback" in failed.log) == (1, False)


@pytest.mark.parametrize("source", ["def broken(:\n", "import not_installed\n", "undefined_name\n"])
def test_a_module_that_cannot_be_imported_shows_the_users_line(lab, source):
    lab.write("broken.py", source)
    failed = lab.run("broken:Trial", max_restarts=3, expect="ERROR")
    assert failed.trial["attempts"] == 1
    assert 'broken.py", line 1' in failed.log
    assert "importlib" not in failed.log


def test_an_exception_that_comes_back_at_its_batch_ends_the_trial_with_its_traceback(lab):
    failed = lab.run(data={"raise_at": 3}, max_restarts=5, expect="ERROR")
    assert (failed.trial["attempts"], failed.trial["restarts"], failed.saved_at("failure")) == (2, 1, [2])
    assert failed.trial["message"].splitlines() == [
        "RuntimeError: the trial's own mistake",
        "To examine it in the debugger: harness trial replay 1 --pdb",
        f"To go on with mended code: harness experiment continue 1 --code {lab.code}",
    ]
    assert failed.log.count("in follow_plan") == 2
    assert "controller.py" not in failed.log


def test_a_passing_fault_costs_one_restart(lab):
    assert lab.run("contract:Misbehaving", hparams={"mistake": "flaky"}, max_restarts=2).trial["restarts"] == 1


def test_a_trial_that_the_scheduler_cannot_follow_stops_no_other(lab):
    troubled = lab.submit("contract:Misbehaving", hparams={"mistake": "bad event"})
    assert lab.run().trial["batches"] == 12
    assert "could not handle this trial" in lab.finish(troubled, expect="ERROR").trial["message"]


def test_exiting_is_not_completing(lab):
    failed = lab.run("contract:Misbehaving", hparams={"mistake": "exit"}, expect="ERROR")
    assert failed.trial["message"].splitlines()[0] == "SystemExit: 0"
