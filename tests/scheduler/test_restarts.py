import time

from harness.service.queries import trials
from tests.scheduler.test_searches import choices, searcher


def test_a_trial_that_saves_between_its_kills_outlives_max_restarts(lab, reference):
    keys = {"min_checkpoint_period": {"batches": 2}}
    killed = lab.run("unattended:SavesAtOnce", data={"kill_at": [3, 5, 7, 9]}, max_restarts=1, **keys)
    assert (killed.trial["restarts"], killed.log.count("using restart 1 of 1")) == (4, 4)
    assert killed.history() == reference(**keys).history()


def test_after_a_failure_the_first_checkpoint_comes_early(lab):
    lab.submit(batches=10_000, data={"kill_at": [1], "hold_at": 2}, max_restarts=1)
    (checkpoint, *_) = lab.until(lambda: lab.store.checkpoints(1))
    assert (checkpoint.reason, checkpoint.batches < 100) == ("safety", True)


def test_a_restart_that_backs_off_frees_its_slot_for_others_and_keeps_its_place_in_its_search(lab, monkeypatch):
    monkeypatch.setenv("HARNESS_SLOTS", "1")
    keys = {"runtime": {"restart_delay_seconds": 300}, "max_restarts": 5, **searcher("grid")}
    lab.submit("exit 3", hparams=choices(1, 2), **keys)
    lab.until(lambda: lab.store.trial(1).restart_at > time.time() + 200)
    other = lab.submit("true")
    lab.until(lambda: lab.store.experiment(other).state == "COMPLETED")
    assert (len(lab.store.trials(1)), len(lab.store.attempts(1))) == (1, 2)
    assert "Its restart is due in" in trials.describe(lab.store, 1)["waiting_for"]


def test_a_restart_falls_due_with_nothing_else_happening(lab):
    failed = lab.run("exit 3", runtime={"restart_delay_seconds": 0.3}, max_restarts=2, expect="ERROR")
    assert (failed.trial["attempts"], "restart 2 of 2 in 0.3 seconds" in failed.log) == (3, True)


def test_an_error_from_the_network_may_repeat_at_one_batch(lab):
    assert lab.run("unattended:LosesItsServer", max_restarts=2).trial["restarts"] == 2


def test_a_script_that_raises_again_after_the_same_step_is_not_run_a_third_time(lab):
    reports = "import determined\nwith determined.core.init() as core: core.train.report_training_metrics(5, {'a': 1})"
    lab.write("reports.py", f"{reports}\nraise KeyError('lr')")
    lab.write("silent.py", "raise KeyError('lr')")
    attempts = [lab.run(f"python {name}.py", max_restarts=3, expect="ERROR") for name in ("reports", "silent")]
    assert [each.trial["attempts"] for each in attempts] == [2, 4]
