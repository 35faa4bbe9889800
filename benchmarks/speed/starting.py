"""How soon trials and commands start."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from references import EPOCH, BareLoop, timed
from table import HERE, Row, config, ratio, run

ROUNDS = 3
HARNESS = str(Path(sys.executable).with_name("harness"))


def _bare(epochs: int) -> "subprocess.Popen[bytes]":
    return subprocess.Popen([sys.executable, "references.py", str(epochs)], cwd=HERE, stdout=subprocess.PIPE)


def _cold_start() -> float:
    began = time.time()
    return float(json.loads(_bare(0).communicate()[0])) - began


def _command(*arguments: str) -> None:
    subprocess.run([HARNESS, *arguments], check=True, stdout=subprocess.DEVNULL)


def _search(epochs: int) -> None:
    searcher = {"name": "random", "max_trials": 32}
    (file := Path(os.environ["HARNESS_HOME"], "search.yaml")).write_text(
        json.dumps(config("Tiny", epochs * EPOCH, searcher=searcher))
    )
    _command("run", str(file), str(HERE), "--fresh")


def rows() -> Iterator[Row]:
    cold = statistics.median(_cold_start() for _ in range(ROUNDS))
    floor = f"a cold process, {cold:.1f} s"
    notes = run("Marked", 1, searcher={"name": "random", "max_trials": 12}, resources={"max_slots": 1})
    gaps = [first - end for end, first in zip(notes["shutdown"], notes["first batch"][1:], strict=False)]
    yield Row("From one trial's last hook to the next one's first batch", floor, statistics.median(gaps) / cold, 0.1)
    for arguments in (["--help"], ["experiment", "list"]):
        seconds = statistics.median(timed(_command, *arguments) for _ in range(3 * ROUNDS))
        yield Row(f"`harness {' '.join(arguments)}`", "the same", seconds / cold, 0.1)

    loop = BareLoop()
    epochs = round(1 / statistics.median(timed(loop.epoch) for _ in range(9)))
    floors, ours = [], []
    for _ in range(ROUNDS):
        floors.append(timed(lambda: [each.communicate() for each in (_bare(16 * epochs), _bare(16 * epochs))]))
        ours.append(timed(_search, epochs))
    each_cold = {"a process for each, estimated,": (statistics.median(floors) + 15 * cold) / statistics.median(floors)}
    floor = f"the same training in two bare processes, {statistics.median(floors):.0f} s"
    yield Row("32 trials of one second each, 2 slots", floor, ratio(ours, floors), 1.25, each_cold)
