"""A full, read-only or absent disk is waited out, and costs no restart."""

import contextlib
import json
import subprocess
import sys

import pytest

from harness.service import control
from harness.service.queries import experiments
from harness.service.queries.queue import describe_queue
from tests.scheduler.test_searches import SCORED, choices, searcher
from tests.support.lab import saved_state, wait_for
from tests.support.layouts import on, slow
from tests.support.paths import ROOT

EVERY_FOUR = {"min_checkpoint_period": {"batches": 4}}
HELD = {"data": {"hold_at": 2}, "batches": 200, "min_checkpoint_period": {"batches": 10}}


def stored_in(folder, **keys):
    return {"checkpoint_storage": {"type": "shared_fs", "host_path": str(folder), **keys}}


@contextlib.contextmanager
def unmounted(folder):
    """Leave an empty folder in its place, as a mount point is, and check that nothing is written into that."""
    away = folder.rename(folder.with_name("away"))
    folder.mkdir()
    yield
    folder.rmdir()
    away.rename(folder)


def waiting_for(lab, number=1):
    return experiments.summary(lab.store, number)["waiting_for"]


@pytest.mark.parametrize(
    ("ranks", "saving_rank"), [(1, None), pytest.param(2, None, marks=slow), pytest.param(2, 1, marks=slow)]
)
def test_a_save_waits_for_its_storage(lab, ranks, saving_rank):
    keys = {**EVERY_FOUR, **on(ranks), **stored_in(storage := lab.folder / "storage", save_on_rank=saving_rank)}
    lab.submit("unattended:Gated", data={"gate_at": 2}, **keys)
    lab.until_held()
    with unmounted(storage):
        lab.release(1)
        assert f"Cannot write checkpoints to {storage}" in lab.until(lambda: waiting_for(lab))
    result = lab.finish(1)
    assert (result.trial["attempts"], result.trial["waiting_for"], "The storage is back" in result.log) == (
        1,
        None,
        True,
    )
    result.assert_equals(lab.run("unattended:Gated", **keys))


def test_past_its_patience_a_trial_trains_on_and_at_its_end_waits_without_a_slot(lab):
    keys = {**EVERY_FOUR, **stored_in(storage := lab.folder / "storage", retry_seconds=0)}
    lab.submit("unattended:Gated", data={"gate_at": 6, "saved_by": 5}, **keys)
    lab.until_held()
    with unmounted(storage):
        lab.release(1)
        lab.until(lambda: not lab.store.running_attempts() and "is not there" in (waiting_for(lab) or ""))
        assert "is not there" in describe_queue(lab.store)["waiting"][0]["waiting_for"]
        assert len(lab.store.attempts(1)) == 1
    result = lab.finish(1)
    assert "This checkpoint is dropped, and training goes on" in result.log
    assert (result.trial["attempts"], result.trial["restarts"], "Resuming at batch 4" in result.log) == (2, 0, True)
    result.assert_equals(lab.run("unattended:Gated", **keys))


def test_a_search_creates_no_trial_meanwhile_and_others_get_its_slots(lab):
    lab.submit(SCORED, 2, choices(1, 2, 3), **searcher("grid"), **stored_in(storage := lab.folder / "storage"))
    with unmounted(storage):
        other = lab.submit("true", resources={"slots_per_trial": 4, "priority": 99})
        lab.until(lambda: lab.store.experiment(other).state == "COMPLETED")
        assert (len(lab.store.trials(1)), lab.store.attempts(1)) == (1, [])
    assert [result.trial["state"] for result in lab.results(lab.finish(1).id)] == ["COMPLETED"] * 3


def test_a_paused_trial_whose_storage_is_absent_keeps_its_checkpoints_and_can_be_killed(lab):
    stopped = lab.run(
        data={"raise_at": 10}, expect="ERROR", **EVERY_FOUR, **stored_in(storage := lab.folder / "storage")
    )
    with unmounted(storage):
        control.continue_(lab.store, 1, ["data.raise_at=null"])
        lab.until(lambda: waiting_for(lab))
        control.kill(lab.store, 1)
        lab.finish(1, expect="CANCELED")
    assert f"Resuming at batch 8 from {stopped.final}" in lab.resume(stopped).log


def test_a_scripts_checkpoint_never_lands_on_the_bare_mount_point(lab):
    lab.write(
        "saves.py",
        "import determined, os, time\nopen('../../held', 'w')\n"
        "while not os.path.exists('../../released'): time.sleep(.02)\n"
        "with determined.core.init() as core, core.checkpoint.store_path({'steps_completed': 1}): pass",
    )
    lab.submit("python saves.py", **stored_in(storage := lab.folder / "storage"))
    lab.until_held()
    with unmounted(storage):
        lab.release(1)
        lab.until(lambda: waiting_for(lab))
    assert lab.finish(1).saved_at() == [1]


@slow
@pytest.mark.parametrize(("kind", "cause"), [("full", "No space left"), ("read-only", "Read-only file system")])
def test_a_real_disk_under_the_storage(lab, disk, kind, cause):
    keys = {**EVERY_FOUR, **on(2), **stored_in(disk.path, save_on_rank=0)}
    lab.submit("unattended:Gated", data={"gate_at": 2}, **keys)
    lab.until_held()
    with disk.out(kind):
        lab.release(1)
        assert cause in lab.until(lambda: waiting_for(lab))
    lab.finish(1).assert_equals(lab.run("unattended:Gated", **keys))


@slow
def test_a_disk_that_fills_up_within_a_relayed_save(lab, disk):
    keys = {**on(2, "fsdp", {"width": 400_000}), **stored_in(disk.path, save_on_rank=0), "batches": 2}
    keys["hparams"] |= {"optimizer": "SGD"}
    (disk.path / "filler").write_bytes(bytes(20 << 20))
    lab.submit(**keys)
    assert "No space left" in lab.until(lambda: waiting_for(lab))
    (disk.path / "filler").unlink()
    assert lab.finish(1).trial["attempts"] == 1


@pytest.fixture
def on_a_disk(harness, disk):
    harness.home = disk.path / "home"
    harness.environment["HARNESS_HOME"] = str(harness.home)
    yield harness
    harness.kill_everything()


@slow
@pytest.mark.parametrize("kind", ["full", "absent"])
def test_a_real_disk_under_the_home(on_a_disk, disk, lab, kind):
    harness, told = on_a_disk, lab.folder / "told"
    notify = {"command": f"cat >> {told}", "events": ["waiting"]}
    harness("experiment", "create", harness.config(notify=notify, **HELD))
    harness.wait_until_held()
    with disk.out(kind):
        wait_for(lambda: told.exists() and told.read_text())
        if kind == "full":
            assert "No space left on device" in harness("experiment", "list")
    harness.release()
    wait_for(lambda: not harness.processes())
    trial, calm = harness.trial(), lab.run(**HELD | {"data": {}})
    assert (trial["state"], trial["restarts"], trial["metrics"]) == ("COMPLETED", 0, calm.trial["metrics"])
    assert saved_state(trial["latest_checkpoint"]["path"]) == saved_state(calm.final)
    assert len(told.read_text().splitlines()) == 1


@slow
def test_wait_says_what_it_waits_for(harness):
    harness(
        "experiment", "create", harness.config("true", **stored_in(storage := harness.folder / "storage")), "--paused"
    )
    with unmounted(storage):
        harness("experiment", "activate", 1)
        waiting = harness.start("experiment", "wait", 1)
        assert "is not there. Mount its disk" in waiting.stdout.readline()
    assert (waiting.communicate()[0].splitlines()[0], waiting.returncode) == ("Experiment 1 is COMPLETED", 0)


@slow
def test_kill_and_delete_work_on_a_full_home(on_a_disk, disk):
    harness = on_a_disk
    harness("experiment", "create", harness.config(**HELD))
    harness.wait_until_held()
    with disk.out("full"):
        harness("experiment", "kill", 1)
        assert "CANCELED" in harness("experiment", "wait", 1, expect=1)
        harness("experiment", "delete", 1, "--yes")


@slow
def test_a_read_only_home_is_named_as_such(on_a_disk, disk):
    on_a_disk("queue")
    with disk.out("read-only"):
        assert f"{on_a_disk.home} cannot be written: Read-only" in on_a_disk("experiment", "list", expect=1)


@slow
def test_a_short_soak():
    command = ["unshare", "--map-root-user", "--mount", sys.executable, ROOT / "benchmarks/soak/measure.py", "20"]
    found = json.loads(subprocess.check_output(command))
    assert (found["exact"], len(found["faults"]), found["attempts"] > found["trials"]) == (True, 9, True)
