import os
import shutil
from pathlib import Path

import pytest

from harness.errors import InputError
from tests.support.lab import LEARNED, saved_state

EVERY_FOUR = {"min_checkpoint_period": {"batches": 4}}
KEEP_ALL = {"checkpoint_storage": {"save_trial_latest": 100}}


def test_a_kill_at_every_write_fsync_and_rename_of_a_save(lab):
    keys = {"min_checkpoint_period": {"batches": 2}, "max_restarts": 100, "batches": 6}
    killed = lab.run("faults:KilledInSaves", data={"kill": True, "pause_at": [2]}, **keys)
    calls = killed.journal("killed")
    assert calls.count("rename") == 1
    assert calls.count("fsync") == 6, "three files, their folder, its parent, and the event"
    assert calls.count("write") > 8
    # Only the last kill comes after the new checkpoint is reported.
    assert killed.journal("start") == [0, *[2] * len(calls), 4]
    assert "Falling back" not in killed.log
    killed.assert_equals(lab.run("faults:KilledInSaves", **keys))
    kept = {checkpoint["uuid"] for checkpoint in killed.checkpoints if checkpoint["state"] == "COMPLETED"}
    assert {entry.name for entry in killed.final.parent.iterdir()} == kept


def truncate(path):
    path.write_bytes(path.read_bytes()[:-10])


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "file"),
    [
        (truncate, "rank-0.safetensors"),
        (flip, "rank-0.safetensors"),
        (truncate, "manifest.json"),
        (flip, "manifest.json"),
        (Path.unlink, "rank-0.safetensors"),
        (shutil.rmtree, ""),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_previous_one_used(lab, reference, damage, file):
    stopped = lab.run(data={"raise_at": 10}, expect="ERROR", **EVERY_FOUR)
    damage(stopped.final / file)
    resumed = lab.resume(stopped, "data.raise_at=null")
    assert f"Falling back to an earlier checkpoint, because {stopped.final / file} " in resumed.log
    assert "Resuming at batch 4" in resumed.log
    resumed.assert_equals(reference(**EVERY_FOUR))


@pytest.mark.parametrize("asks", [False, True])
def test_damage_that_is_met_halfway_through_restoring_leaves_no_trace(lab, asks):
    keys = {"hparams": {"width": 100_000}, **EVERY_FOUR}
    stopped = lab.run("frozen:Unhooked", data={"raise_at": 10, "asks": asks}, expect="ERROR", **keys)
    flip(stopped.final / "rank-0.safetensors")
    resumed = lab.resume(stopped, "data.raise_at=null")
    assert "Resuming at batch 4" in resumed.log
    assert resumed.journal("initial") == ([0, 4] if asks else [])
    assert resumed.trial["restarts"] == 0
    resumed.assert_equals(lab.run("frozen:Unhooked", **keys))


def test_with_no_good_checkpoint_nothing_starts_and_nothing_is_lost(lab):
    stopped = lab.run(data={"raise_at": 10}, expect="ERROR", **EVERY_FOUR)
    files = [Path(checkpoint["path"]) / "rank-0.safetensors" for checkpoint in stopped.checkpoints]
    for file in files:
        flip(file)
    failed = lab.resume(stopped, "data.raise_at=null", "max_restarts=5", expect="ERROR")
    assert all(str(file) in failed.trial["message"] for file in files)
    assert (failed.trial["attempts"], failed.trial["metrics"]) == (2, stopped.trial["metrics"])
    flip(files[-1])
    assert "Resuming at batch 8" in lab.resume(failed).log


def test_damage_that_only_a_resume_could_find_shows_in_later_listings(lab):
    stopped = lab.run(data={"raise_at": 10}, expect="ERROR", **EVERY_FOUR)
    for checkpoint in stopped.checkpoints:
        times = (file := Path(checkpoint["path"], "rank-0.safetensors")).stat()
        flip(file)
        os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    failed = lab.resume(stopped, "data.raise_at=null", expect="ERROR")
    assert {checkpoint["state"] for checkpoint in failed.checkpoints} == {"DAMAGED"}


def test_a_full_disk_names_the_path_and_spares_the_last_checkpoint(lab):
    keys = {"hparams": {"width": 4000}, **EVERY_FOUR}
    failed = lab.run("faults:DiskFills", data={"fills": True}, expect="ERROR", **keys)
    assert f"Cannot write checkpoints to {failed.final.parent}: File too large" in failed.trial["message"]
    assert "Traceback" not in failed.log
    assert list(failed.final.parent.iterdir()) == [failed.final]
    lab.resume(failed, "data.fills=false").assert_equals(lab.run("faults:DiskFills", **keys))


def test_unwritable_storage_is_refused_on_submission(lab):
    (lab.folder / "file").touch()
    with pytest.raises(InputError, match=f"Cannot write checkpoints to {lab.folder}/file/inside"):
        lab.submit(checkpoint_storage={"type": "shared_fs", "host_path": "file/inside"})
    assert lab.store.experiments() == []


def test_storage_that_has_become_unwritable_is_caught_before_training(lab):
    experiment_id = lab.submit(checkpoint_storage={"type": "directory", "container_path": "storage"})
    shutil.rmtree(lab.folder / "storage")
    (lab.folder / "storage").touch()
    failed = lab.finish(experiment_id, expect="ERROR")
    assert str(lab.folder / "storage") in failed.trial["message"]
    assert failed.journal("batch") == []


@pytest.mark.oldest_torch
def test_saving_and_resuming_write_nothing_to_tmpdir(lab):
    tmpdir = lab.folder / "tmp"
    tmpdir.mkdir()
    # An entry made there, even for a moment, would change the folder's time.
    (tmpdir / "torchinductor").mkdir()
    variables = [f"TMPDIR={tmpdir}", f"TORCHINDUCTOR_CACHE_DIR={tmpdir}/torchinductor"]
    lab.run(batches=1, environment={"environment_variables": variables})  # importing torch 2.9 makes a folder there
    before = tmpdir.stat().st_mtime_ns
    lab.check_exact(pause_at=[5], environment={"environment_variables": variables}, **EVERY_FOUR)
    assert tmpdir.stat().st_mtime_ns == before


def test_a_slow_save_holds_exactly_its_step_and_a_pause_waits_for_it(lab):
    attempt = lab.store.home.attempt(1, 1, 1).path
    environment = {"environment_variables": [f"ATTEMPT_ONE={attempt}"]}
    slow = lab.run("faults:SlowWriter", environment=environment, **EVERY_FOUR, **KEEP_ALL)
    (events_while_held,) = slow.journal("while held")
    assert '"checkpoint"' not in events_while_held
    assert '"ended"' not in events_while_held
    assert [(c["batches"], c["reason"]) for c in slow.checkpoints[:2]] == [(4, "period"), (7, "pause")]
    assert slow.trial["attempts"] == 2
    assert saved_state(slow.checkpoints[0]["path"], only=LEARNED) == lab.run(batches=4).learned()


def test_without_memory_for_a_copy_saves_are_streamed(lab):
    _, paused = lab.check_exact("faults:ShortOfMemory", pause_at=[9], **EVERY_FOUR)
    assert "no memory for a copy" in paused.log
    assert paused.learned() == lab.run().learned()


@pytest.mark.oldest_torch
def test_a_signal_that_also_reaches_the_loaders_workers(lab):
    keys = {
        "hparams": {"loader": {"num_workers": 1, "prefetch_factor": 1}},
        "optimizations": {"aggregation_frequency": 5},
    }
    signalled = lab.run("faults:SignalsItsGroup", data={"signal": True}, **keys)
    assert signalled.saved_at("pause") == [5]
    signalled.assert_equals(lab.run("faults:SignalsItsGroup", **keys))


def test_a_trial_can_still_terminate_its_own_processes(lab):
    assert lab.run("faults:UsesPool").trial["attempts"] == 1
