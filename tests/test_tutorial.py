"""Follows docs/tutorial.md: writes its files, runs its commands, and checks what it says of their results."""

import re

import pytest

from tests.support.pages import copy_page, run
from tests.support.paths import ROOT

TUTORIAL = ROOT / "docs/tutorial.md"


def copy_tutorial(parent):
    (folder := parent / "tutorial").mkdir()
    return folder, copy_page(TUTORIAL, folder)


def accuracy_in(lines):
    return float(re.search(r"accuracy (\S+)", lines[-1])[1])


@pytest.mark.slow
def test_the_tutorials_plain_loop_learns(harness):
    folder, steps = copy_tutorial(harness.folder)
    command, shown = steps[0]
    assert accuracy_in(run(command, shown, folder, harness.environment)) > 0.95


@pytest.mark.slow
def test_the_tutorials_trial_does_what_the_page_says(harness):
    folder, steps = copy_tutorial(harness.folder)
    printed = {command: run(command, shown, folder, harness.environment) for command, shown in steps[1:]}

    straight, resumed = harness.trial(1), harness.trial(2)
    assert (straight["attempts"], resumed["attempts"], resumed["restarts"]) == (1, 2, 0)
    assert resumed["metrics"] == straight["metrics"]
    paused_at = int(re.search(r"paused at batch (\d+)", printed["harness run const.yaml --fresh"][-1])[1])
    assert paused_at < resumed["best_checkpoint"]["batches"], "the diff has to cover batches after the resume"

    search = harness.json("experiment", "describe", 3)
    assert len(search["trials"]) == 8
    assert {trial["batches"] for trial in search["trials"]} == {200, 800}
    assert printed["python predict.py"][-1].startswith(f"trial {search['ranking'][0]}:")
    assert accuracy_in(printed["python predict.py"]) > 0.9
