"""One machine writes what another has just looked for, on a disk that caches as NFS does."""

import os
import shutil
import uuid
from types import SimpleNamespace

import pytest

from harness.checkpoint.format import script_folder
from harness.checkpoint.format.integrity import fault_in
from harness.checkpoint.restore.opening import open_checkpoint
from harness.checkpoint.stores.local import Storage
from harness.executors.slurm.job.attempt import INGESTED, has_successor, successor
from harness.executors.slurm.job.folder import JOB, JobFolder
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.events import CheckpointSaved, Ended, EventWriter
from harness.protocol.side_files.metadata import Metadata
from harness.protocol.side_files.resumes import BatchLog
from harness.protocol.supervision.rank_folder import RankEnding
from harness.scheduler.attempts.leftovers import _was_cut_off
from harness.snapshots.linked_paths import last_activity
from harness.snapshots.working_folder import WorkingFolder
from harness.store.home import Home
from harness.system import files
from harness.worker.hangs import HangDetector
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow
UUID = str(uuid.uuid4())


@pytest.fixture
def views(shared_disk):
    """The folder as the machine that writes sees it, and as the one that reads does."""
    return shared_disk.server, shared_disk.mount("reader")


@pytest.fixture
def attempts(views):
    (views[0] / "attempt-1").mkdir()
    return [AttemptFolder(view / "attempt-1") for view in views]


def emit(attempt, event):
    writer = EventWriter(attempt.events)
    writer.emit(event)
    writer.close()


def test_the_stand_in_caches_misses_and_sizes_until_an_open(views):
    there, here = (view / "file" for view in views)
    assert not here.exists()
    there.write_text("a")
    assert not here.exists()
    assert list(here.parent.iterdir()) == [here]
    assert here.stat().st_size == 1
    there.write_text("abc")
    assert here.stat().st_size == 1
    assert here.read_text() == "abc"


@pytest.mark.parametrize("lookup", ["exists_uncached", "has_appeared", "stat_uncached"])
def test_a_file_is_found_below_any_number_of_folders_that_were_missed(views, lookup):
    there, here = (view / "a/b/c/file" for view in views)
    assert not getattr(files, lookup)(here)
    there.parent.mkdir(parents=True)
    there.touch()
    assert getattr(files, lookup)(here)


def test_a_poll_opens_at_most_one_folder(views, monkeypatch):
    (views[0] / "a/b").mkdir(parents=True)
    (views[0] / "a/b/file").touch()
    opened, real_open = [], os.open
    monkeypatch.setattr(os, "open", lambda path, flags: (real_open(path, flags), opened.append(path))[0])
    assert files.has_appeared(views[1] / "a/b/file")
    assert not opened
    assert not files.exists_uncached(views[1] / "a/b/absent/file")
    assert opened == [views[1] / "a/b"]


def test_a_ranks_ending_is_found(attempts):
    there, here = (attempt.rank(1) for attempt in attempts)
    assert here.read_ending() is None
    there.write_ending(RankEnding("completed"))
    assert here.read_ending().outcome == "completed"


def test_events_are_found_and_the_fence_is_after_the_last(attempts):
    there, here = attempts
    assert here.read_events(0) == ([], 0)
    emit(there, saved := CheckpointSaved(UUID, 4, 1, "pause"))
    assert here.read_events(0)[0] == [saved]
    emit(there, Ended("completed"))
    here.fence()
    assert there.read_events(0)[0] == [saved, Ended("completed")]


def test_a_jobs_next_attempt_is_found(attempts):
    there, here = attempts
    assert JobFolder.of(here) is JobFolder.of(successor(here)) is None
    (there.path / JOB).mkdir()
    assert not has_successor(here)
    successor(there).path.mkdir()
    (successor(there).path / JOB).symlink_to(f"../attempt-1/{JOB}")
    assert JobFolder.of(successor(here)) == JobFolder(here.path / JOB)
    assert has_successor(here)


def test_asking_for_the_next_attempt_does_not_hide_it_from_slurm(attempts):
    there, here = attempts
    assert not has_successor(here)
    successor(there).path.mkdir()
    assert successor(here).path.exists()


def test_a_job_learns_which_checkpoints_are_the_schedulers(attempts):
    there, here = attempts
    assert here.read_number(INGESTED) is None
    there.write_number(INGESTED, 7)
    assert here.read_number(INGESTED) == 7


def test_a_save_that_was_announced_is_not_taken_for_cut_off(attempts):
    there, here = attempts
    there.begun_saves.write_text(UUID)
    assert _was_cut_off(here, UUID)
    emit(there, CheckpointSaved(UUID, 4, 1, "pause"))
    assert not _was_cut_off(here, UUID)


def test_a_sweep_spares_a_checkpoint_that_it_once_saw_unfinished(views):
    there, here = (view / UUID for view in views)
    there.mkdir()
    assert fault_in(here)
    script_folder.seal(there, {})
    assert Storage(views[1]).sweep(keep=()) == [here]
    assert fault_in(here) is None


def test_a_checkpoint_that_was_missed_is_whole_and_can_be_deleted(views):
    there, here = (Storage(view / "checkpoints") for view in views)
    assert fault_in(here.path_of(UUID)).endswith("is gone")
    there.path_of(UUID).mkdir(parents=True)
    script_folder.seal(there.path_of(UUID), {})
    assert fault_in(here.path_of(UUID)) is None
    other = str(uuid.uuid4())
    assert not here.path_of(other).exists()
    there.path_of(other).mkdir()
    here.delete(other)
    assert not there.path_of(other).exists()


def test_a_resume_opens_a_checkpoint_that_was_missed(views):
    sample = min((ROOT / "tests/samples").rglob("manifest.json")).parent
    assert not (views[1] / "checkpoints").exists()
    shutil.copytree(sample, views[0] / "checkpoints" / UUID)
    assert open_checkpoint(views[1] / "checkpoints" / UUID).manifest


def test_a_working_folder_keeps_what_the_trial_wrote_on_another_machine(views, tmp_path):
    (code := tmp_path / "code").mkdir()
    for name in ("changed", "unchanged"):
        (code / name).write_text("original")
    there, here = map(WorkingFolder, views)
    assert here.files_read() is None
    there.fill(code)
    (there.path / "changed").write_text("the trial's")
    here.drop_unchanged()
    assert not (here.path / "unchanged").exists()
    there.fill(code)
    here.drop_unchanged()
    assert {file.name: file.read_text() for file in there.path.iterdir()} == {"changed": "the trial's"}


def test_heartbeats_whose_times_are_cached_are_no_hang(attempts, monkeypatch):
    there, here = (attempt.rank(0) for attempt in attempts)
    there.path.mkdir(parents=True)
    there.heartbeat.touch()
    now = 0
    monkeypatch.setattr("harness.worker.hangs.time", SimpleNamespace(monotonic=lambda: now))
    detector = HangDetector([here], timeout=3, tick=1)
    for now in range(1, 10):
        os.utime(there.heartbeat, (now, now))
        assert detector.what_hangs() is None
    verdicts = []
    for now in range(10, 17):  # noqa: B007 (the clock reads it)
        verdicts.append(detector.what_hangs())
    assert verdicts[-1] == "The trial"


def test_a_save_that_goes_on_is_seen_to(attempts):
    there, here = (attempt.rank(0) for attempt in attempts)
    there.path.mkdir(parents=True)
    there.saving.touch()
    os.utime(there.saving, (0, 0))
    long_ago = here.seconds_since_saving()
    there.saving.touch()
    assert here.seconds_since_saving() < long_ago / 2


def test_an_attempts_last_activity_is_its_last(attempts):
    there, here = attempts
    there.log.touch()
    for moment in (100, 200):
        os.utime(there.log, (moment, moment))
        assert last_activity([here.path]) == moment


def test_a_resume_finds_the_batches_of_an_attempt_that_was_missed(views):
    there, here = views
    assert not (here / "attempt-1").exists()
    for name in ("attempt-1", "attempt-2"):
        (there / name).mkdir()
    earlier, later = BatchLog(there / "attempt-1", 0, "same", 0), BatchLog(here / "attempt-2", 0, "same", 0)
    earlier.append([(5, 0.5)])
    assert later.of_earlier_attempts() == [(5, 0.5)]
    for log in (earlier, later):
        log.close()


def test_notes_and_borrowed_storage_are_found(views):
    there, here = views
    assert Metadata(here).read(UUID) is None
    assert not Home(here).has_borrowed("/storage/trial-1")
    Home(there).note_borrowed(["/storage"])
    assert Home(here).has_borrowed("/storage/trial-1")
    assert Metadata(here).read(UUID) is None
    Metadata(there).write(UUID, {"a": 1})
    assert Metadata(here).read(UUID) == {"a": 1}
