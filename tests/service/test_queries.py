"""Queries change nothing, start nothing, and come in pages."""

import contextlib
import sqlite3

import pytest

from harness.records import Page
from harness.service import control
from harness.service.connection import Reader
from harness.service.queries import checkpoints, experiments, metrics, trials
from harness.service.queries.queue import describe_queue
from harness.service.queries.summaries import summaries
from harness.system.locks import is_held
from tests.scheduler.test_searches import SCORED, choices, searcher
from tests.support.lab import warm_start


@pytest.fixture
def reader(lab):
    with contextlib.closing(Reader(lab.store.home)) as reader:
        yield reader


def test_pages_add_up_to_the_whole_listing(lab, reader):
    lab.search(SCORED, 4, choices(1, 2, 3), **searcher("grid"))
    lab.submit(), lab.submit()
    listings = [
        (summaries,),
        (trials.of_experiment, 1),
        (metrics.reports, [1, 2, 3]),
        (checkpoints.of_trials, [3, 1, 2]),
    ]
    for listing in listings:
        whole = reader.query(*listing)
        pages = [reader.query(*listing, page=Page(offset, 2)) for offset in range(0, len(whole) + 2, 2)]
        assert (len(whole) > 2, len(pages[0]), pages[-1]) == (True, 2, [])
        assert [row for page in pages for row in page] == whole


def test_reading_a_home_with_work_starts_no_scheduler_and_cannot_write(lab, reader):
    lab.submit()
    before = lab.store.stamp()
    assert reader.query(experiments.describe, 1)["state"] == "QUEUED"
    assert [each["experiment_id"] for each in reader.query(describe_queue)["waiting"]] == [1]
    with pytest.raises(sqlite3.OperationalError, match="readonly"):
        reader.query(control.pause, 1)
    assert (lab.store.stamp(), is_held(lab.store.home.scheduler_lock), lab.store.attempts(1)) == (before, False, [])


def test_a_trial_knows_its_parent_and_its_times(lab, reader):
    parent = lab.run(batches=2)
    child = lab.run(batches=2, start=warm_start(parent.final)).trial
    assert (parent.trial["parent_id"], child["parent_id"]) == (None, parent.trial["id"])
    (attempt,) = lab.store.attempts(child["id"])
    assert child["created_at"] <= attempt.started_at <= attempt.ended_at == child["ended_at"]
    times = [report.reported_at for report in lab.store.reports([1, 2], None)]
    assert times == sorted(set(times))
