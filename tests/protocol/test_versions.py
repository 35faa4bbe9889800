"""What a worker of another release writes is understood, or refused by name."""

import json
import math
import shutil

import pytest

from harness.errors import HarnessError
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.events import CheckpointSaved, Ended, EventWriter, RungsReached, read_events
from harness.protocol.spec import AttemptSpec
from harness.protocol.version import VERSION
from tests.support.lab import wait_for
from tests.support.paths import ROOT, SAMPLES


def test_the_files_of_the_first_release_are_read():
    attempt = AttemptFolder(SAMPLES / "home-3-paused/experiments/1/trial-1/attempt-1")
    events = attempt.read_events(0)[0]
    assert (AttemptSpec.read(attempt.spec).version, events[-1], events[-1].time) == (1, Ended("paused"), None)
    assert [event.batches for event in events if isinstance(event, CheckpointSaved)] == [3]


def test_an_event_keeps_its_values_and_gets_a_time(tmp_path):
    writer = EventWriter(tmp_path / "events")
    writer.emit(Ended("failed", "a file named \udce9"))
    writer.emit(RungsReached(1, 2, math.nan))
    ended, reached = read_events(tmp_path / "events", 0)[0]
    assert (ended.message, math.isnan(reached.metric)) == ("a file named \udce9", True)
    assert 0 < ended.time <= reached.time


def test_an_unknown_field_is_ignored_and_a_later_version_is_refused(tmp_path):
    line = {"event": "ended", "version": VERSION, "outcome": "paused", "new": 1}
    (file := tmp_path / "events").write_text(json.dumps(line) + "\n")
    assert read_events(file, 0)[0] == [Ended("paused")]
    file.write_text(json.dumps(line | {"version": VERSION + 1}) + "\n")
    for read in (lambda: read_events(file, 0), lambda: AttemptSpec.read(file)):
        with pytest.raises(HarnessError, match=f"protocol version {VERSION + 1}.*Upgrade trial-harness"):
            read()


def test_a_failure_of_an_attempt_from_before_an_upgrade_spends_no_restart(lab):
    lab.write(
        "old.sh",
        "test -e ../../held && exit; touch ../../held; until test -e ../../released; do sleep .02; done; exit 3",
    )
    experiment_id = lab.submit("sh old.sh", max_restarts=0)
    lab.until_held()
    spec = lab.store.home.attempt(1, 1, 1).spec
    spec.write_text(json.dumps({key: value for key, value in json.loads(spec.read_text()).items() if key != "version"}))
    lab.release(experiment_id)
    result = lab.finish(experiment_id)
    assert (result.trial["attempts"], result.trial["restarts"], "was upgraded" in result.log) == (2, 0, True)


def test_a_scheduler_whose_package_is_upgraded_goes_on_as_the_new_release(harness):
    installed = shutil.copytree(ROOT / "harness", harness.folder / "site/harness")
    harness.environment["PYTHONPATH"] = str(installed.parent)
    waits = "touch ../../held; until test -e ../../released; do sleep .02; done"
    harness("experiment", "create", harness.config(waits))
    harness.wait_until_held()
    (scheduler,) = harness.processes("harness.scheduler")
    with (installed / "scheduler/__main__.py").open("r+") as file:
        old = file.read()
        file.seek(0)
        file.write(f"open({str(harness.folder / 'upgraded')!r}, 'w').close()\n{old}")
    (installed / "__init__.py").touch()
    wait_for((harness.folder / "upgraded").exists)
    assert harness.processes("harness.scheduler") != [scheduler]
    harness.release()
    harness("experiment", "wait", 1)
    assert (harness.trial()["attempts"], (harness.home / "scheduler.log").read_text()) == (1, "")
