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


def outline(line):
    """Return the line without what varies between runs and machines: paths, numbers, curves and padding."""
    line = re.sub(r"\S*/\S*", "PATH", line)
    line = re.sub(r"\d[\d.]*(e-\d+)?", "N", line)
    line = re.sub("[▁-█]+", "CURVE", line)
    return " ".join(line.split())


def run(command, shown, folder, environment):
    """Run a command of the page, press Ctrl-C where the page does, and return the lines that it printed."""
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
    return lines


def accuracy_in(lines):
    return float(re.search(r"accuracy (\S+)", lines[-1])[1])


@pytest.mark.slow
def test_the_tutorial_does_what_it_says(harness):
    folder = harness.folder / "tutorial"
    folder.mkdir()
    printed = {}
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", TUTORIAL.read_text(), re.DOTALL | re.MULTILINE):
        if language != "console":
            name, text = block.removeprefix("# ").split("\n", 1)
            (folder / name).write_text(text)
            continue
        for step in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            command, *shown = step.splitlines()
            printed[command] = run(command, shown, folder, harness.environment)
            assert set(map(outline, shown)) - {CTRL_C} <= set(map(outline, printed[command])), printed[command]

    assert accuracy_in(printed["python loop.py"]) > 0.95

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
