"""How long the commands that only read take, each beside the least that such a command can take."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from table import HARNESS, Row, ratio

from harness import client

ROUNDS = 15
EXPERIMENTS = 20
LOG_BYTES = 10**9


def _seconds(command: str) -> float:
    began = time.perf_counter()
    subprocess.run([HARNESS, *command.split()], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def _row(measure: str, command: str, floor: str) -> Row:
    """Time the two commands by turns. The first round, which may write bytecode, does not count."""
    rounds = [(_seconds(command), _seconds(floor)) for _ in range(1 + ROUNDS)]
    ours, floors = zip(*rounds[1:], strict=True)
    return Row(measure, f"`harness {floor}`, {1000 * statistics.median(floors):.0f} ms", ratio(ours, floors), 1.5)


def _run_experiments() -> None:
    """Fill the home with experiments that have completed, each with a config of its own."""
    config = {"entrypoint": "echo done", "searcher": {"name": "single", "metric": "loss"}}
    with tempfile.TemporaryDirectory() as code:
        experiments = [client.create_experiment(config | {"name": f"run {n}"}, code) for n in range(EXPERIMENTS)]
    if {experiment.wait() for experiment in experiments} != {"COMPLETED"}:
        sys.exit("An experiment that only runs `echo` did not complete.")


def _lengthen(log: Path) -> None:
    lines = "".join(f"batch {n:>5}/10000  training    loss={1 / (n + 1):.6f}  accuracy=0.5\n" for n in range(10_000))
    with log.open("a") as file:
        while file.tell() < LOG_BYTES:
            file.write(lines)
        os.fsync(file)  # Otherwise the kernel would write it out during the rounds.


def rows() -> Iterator[Row]:
    _run_experiments()
    yield _row(f"`harness experiment list`, {EXPERIMENTS} experiments", "experiment list", "--help")
    (log,) = Path(os.environ["HARNESS_HOME"]).glob("experiments/*/trial-1/attempt-1/log.txt")
    _lengthen(log)
    yield _row("`harness trial logs 1 --tail 100`, 1 GB of log", "trial logs 1 --tail 100", "trial logs 1 --head 100")
