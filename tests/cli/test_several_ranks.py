import signal

from tests.support.lab import saved_state, wait_for
from tests.support.layouts import on, slow


@slow
def test_ctrl_c_pauses_all_ranks_and_the_same_command_goes_on(harness):
    config = harness.config("ranks:Everything", 60, data={"hold_at": 3}, **on(2, "fsdp") | {"scheduling_unit": 100})
    running = harness.start("run", config)
    harness.wait_until_held()
    running.send_signal(signal.SIGINT)
    assert "is paused at batch" in running.communicate()[0]
    assert harness.processes() == []
    harness.release()
    assert "[rank 0] harness: Resuming at batch" in harness("run", config)
    assert {line["rank"] for line in harness.json("trial", "logs", 1)} == {0}
    assert harness("experiment", "logs", 1, "--rank-id", 1) == ""
    assert harness.json("checkpoint", "verify", harness.trial()["latest_checkpoint"]["path"])["intact"]


@slow
def test_a_trial_waits_until_all_its_slots_are_free_and_a_kill_leaves_no_rank(harness):
    endless = {"batches": 10**6, "data": {"hold_at": 1}}
    harness("experiment", "create", harness.config(**endless))
    harness.wait_until_held(1)
    harness("experiment", "create", harness.config(**endless, **on(2)))
    assert harness.trial(2)["state"] == "QUEUED"
    harness("experiment", "kill", 1)
    harness.wait_until_held(2)
    assert len(harness.workers()) == 3
    harness("experiment", "kill", 2)
    wait_for(lambda: harness.processes() == [])


@slow
def test_a_power_cut_costs_no_bit_and_no_restart(harness, lab):
    keys = on(3, "zero") | {"min_checkpoint_period": {"batches": 4}, "scheduling_unit": 100}
    config = harness.config("ranks:Everything", 60, data={"saved_by": 6, "hold_at": 6}, **keys)
    harness.environment["HARNESS_SLOTS"] = "3"
    running = harness.start("run", config)
    harness.wait_until_held()
    harness.kill_everything()
    running.communicate()
    harness.release()
    assert "Resuming at batch" in harness("run", config)
    straight, cut = lab.run("ranks:Everything", 60, **keys), harness.trial()
    assert (saved_state(cut["latest_checkpoint"]["path"]), cut["restarts"]) == (saved_state(straight.final), 0)


@slow
def test_check_compares_every_rank(harness):
    assert harness("check", harness.config("ranks:Everything", **on(2, "fsdp"))).splitlines()[-1].startswith("exact")
    found = harness.json("check", harness.config("ranks:ForgetsOnOneRank", **on(2)), expect=1)
    assert found["divergence"]["state"].startswith("ranks/1/callbacks/tally")


def test_a_trial_that_could_never_start_is_refused(harness):
    assert "there are only 2 slots. Lower it, or raise HARNESS_SLOTS" in harness(
        "run", harness.config(**on(3)), expect=2
    )
    too_few = harness.config(**on(2, hparams={"global_batch_size": 1}))
    assert "1 records cannot be shared among 2 slots" in harness("validate", too_few, expect=2)
    assert harness.json("experiment", "list") == []
