"""Follows a page of the docs: writes its files, and runs its commands."""

import re
import shlex
import signal
import subprocess

from tests.support.command import HARNESS

CTRL_C = "^C"


def copy_page(page, folder):
    """Write the page's files into the folder, and return each command with the output that the page shows."""
    steps = []
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        if language == "console":
            for step in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
                command, *shown = step.splitlines()
                steps.append((command, shown))
        else:
            name, text = block.removeprefix("# ").split("\n", 1)
            (folder / name).write_text(text)
    return steps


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
