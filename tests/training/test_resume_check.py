"""What a resume finds when it checks itself."""

import json
from pathlib import Path

import pytest

from harness.protocol.side_files.resumes import NO_DATA, BatchLog, BatchRecord
from tests.support.lab import resume_from
from tests.support.layouts import moved_to, on, slow

FILED = "ordinary:ReadsAFile"
KILLED = {"min_checkpoint_period": {"batches": 5}, "max_restarts": 2, "scheduling_unit": 100}
AT_NINE = {"kill_at": [9], "saved_by": 9}


def summaries(result):
    return [each["summary"] for each in result.trial["resumes"]]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=slow)])
def test_batches_that_are_redone_are_compared_whatever_other_metrics_do(lab, ranks):
    result = lab.run(FILED, data=AT_NINE, **KILLED, **on(ranks))
    assert (result.trial["exact"], summaries(result)) == (True, ["resumed at 5, 3 batches reproduced"])
    assert "Checked: resumed at 5, 3 batches reproduced." in result.log


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=slow)])
def test_the_first_batch_that_differs_is_named_on_whichever_rank(lab, ranks):
    plan = AT_NINE | {"faulty_batch": 7, "rank": ranks - 1}
    result = lab.run(FILED, data=plan, **KILLED, **on(ranks))
    (resume,) = result.trial["resumes"]
    assert (result.trial["exact"], resume["reproduced"], resume["differs_at"]) == (False, 2, 7)
    assert f"but batch 7{' on rank 1' * (ranks - 1)} had loss" in resume["summary"]
    assert "This resume is not exact: batch 7" in result.log


@pytest.mark.parametrize("has_changed", [False, True])
def test_a_checkpoint_knows_the_data_that_comes_next(lab, has_changed):
    first = lab.run(FILED, 3)
    if has_changed:
        (lab.store.home.experiment(first.id) / "data").write_text("1")
    (resume,) = lab.resume(first, "searcher.max_length.batches=6").trial["resumes"]
    assert (resume["next_data_matches"], resume["exact"]) == (not has_changed, not has_changed)
    assert ("batch 3 has other data" if has_changed else "resumed at 3, on the expected data") in resume["summary"]


def test_a_checkpoint_that_is_written_in_the_background_knows_it_too(lab):
    first = lab.run(FILED, min_checkpoint_period={"batches": 3}, checkpoint_storage={"save_trial_latest": 9})
    at_three = first.checkpoints[0]["path"]
    assert len(json.loads(Path(at_three, "manifest.json").read_text())["next_data"][0]) == 16
    assert summaries(lab.run(FILED, start=resume_from(at_three))) == ["resumed at 3, on the expected data"]


@slow
def test_a_pause_does_not_wait_for_data_that_is_slow_to_come(lab):
    assert summaries(lab.run("ordinary:Stalls", 4, data={"pause_at": [3]})) == ["resumed at 3"]


def test_a_change_that_the_user_makes_is_no_fault(lab):
    failed = lab.run(data=AT_NINE, expect="ERROR", **KILLED | {"max_restarts": 0})
    result = lab.resume(failed, "hyperparameters.global_batch_size=6")
    assert (result.trial["exact"], summaries(result)) == (True, ["resumed at 5"])


@slow
def test_another_number_of_ranks_is_not_exact(lab):
    result = lab.resume(lab.run(batches=2), "searcher.max_length.batches=4", *moved_to(2))
    assert summaries(result) == ["resumed at 2, but the number of ranks was 1 and is now 2"]


def test_what_cannot_be_saved_is_named_at_the_first_save_and_spoils_only_a_resume(lab):
    straight = lab.run("ordinary:SecondLoader")
    assert "SecondLoader.unlabelled changes during training and cannot be saved" in straight.log
    assert straight.trial["exact"]
    paused = lab.run("ordinary:SecondLoader", data={"pause_at": [3]})
    assert summaries(paused) == ["resumed at 3, but SecondLoader.unlabelled could not be saved, and starts afresh"]


def test_a_counter_in_loader_workers_is_named_and_its_effect_is_found(lab):
    result = lab.run("ordinary:CountsInWorkers", data={"pause_at": [5]})
    assert "Counting.calls changes in the loader's workers" in result.log
    assert [each["differs_at"] for each in result.trial["resumes"]] == [5]


@slow
def test_describe_shows_the_check(harness):
    harness("run", harness.config(FILED, data=AT_NINE, **KILLED))
    assert "yes: resumed at 5, 3 batches reproduced" in harness("experiment", "describe", 1)
    assert "Exact: no: resumed at 5, 1 batch reproduced, but batch 6" in harness(
        "run", harness.config(FILED, data=AT_NINE | {"faulty_batch": 6}, file="faulty.yaml", **KILLED)
    )
    assert [harness.json("trial", "describe", number)["exact"] for number in (1, 2)] == [True, False]


def log_of(folder, attempt, first_batch, losses=(), conditions="a"):
    (path := folder / f"attempt-{attempt}").mkdir()
    log = BatchLog(path, 0, conditions, first_batch)
    log.append((NO_DATA, loss) for loss in losses)
    log.close()
    return log


def expected_by(log):
    return [each.loss for each in log.of_earlier_attempts()]


def test_each_batch_is_compared_with_its_first_record(tmp_path):
    log_of(tmp_path, 1, 0, [1, 2, 3, 4])
    second = log_of(tmp_path, 2, 1, [20, 30, 40, 50])
    third = log_of(tmp_path, 3, 2)
    assert expected_by(third) == [3, 4, 50]
    second.supersede_earlier()
    assert expected_by(third) == [30, 40, 50]


def test_attempts_under_other_conditions_end_the_comparison(tmp_path):
    log_of(tmp_path, 1, 0, [1, 2, 3])
    assert expected_by(log_of(tmp_path, 2, 1, [9], conditions="b")) == []
    assert expected_by(log_of(tmp_path, 3, 2)) == []


@pytest.mark.parametrize("tail", [b"\1\2\3", bytes(32)], ids=["torn", "zeros"])
def test_a_damaged_end_of_a_log_is_passed_over(tmp_path, tail):
    log_of(tmp_path, 1, 0, [1])
    (file,) = (tmp_path / "attempt-1").iterdir()
    file.write_bytes(file.read_bytes() + tail)
    assert log_of(tmp_path, 2, 0).of_earlier_attempts() == [BatchRecord(NO_DATA, 1)]
