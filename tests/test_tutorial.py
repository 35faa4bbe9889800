"""Follows docs/tutorial.md: writes its files, runs its commands, and checks what it says of their results."""

import re
import shlex
import signal
import subprocess

import pytest

from tests.support.command import HARNESS
from tests.support.paths import ROOT

TUTORIAL = ROOT / "docs/tutorial.md"
CTRL_C = "^C"


def copy_tutorial(parent):
    """Write the page's files into a new folder. Return that, and each command with the output that the page shows."""
    folder = parent / "tutorial"
    folder.mkdir()
    steps = []
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", TUTORIAL.read_text(), re.DOTALL | re.MULTILINE):
        if language == "console":
            for step in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
                command, *shown = step.splitlines()
                steps.append((command, shown))
        else:
            name, text = block.removeprefix("# ").split("\n", 1)
            (folder / name).write_text(text)
    return folder, steps


def outline(line):
    """Return the line without what varies between runs and machines: paths, numbers, curves and padding."""
    line = re.sub(r"\S*/\S*", "PATH", line)
    line = re.sub(r"\d[\d.]*(e-\d+)?", "N", line)
    line = re.sub("[▁-█]+", "CURVE", line)
    return " ".join(line.split())


def run(command, shown, folder, environment):
    """Run a command, press Ctrl-C where the page does, check the output against the page's, and return it."""
    program, *arguments = shlex.split(command)
    interrupt_after = shown.index(CTRL_C) if CTRL_C in shown else None
    lines = []
    with subprocess.Popen(
        [HARNESS.with_name(program), *arguments],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        for line in process.stdout:
            lines.append(line.rstrip("\n"))
            if len(lines) == interrupt_after:
                process.send_signal(signal.SIGINT)
    assert process.returncode == (0 if interrupt_after is None else 128 + signal.SIGINT), lines
    assert set(map(outline, shown)) - {CTRL_C} <= set(map(outline, lines)), lines
    return lines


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
