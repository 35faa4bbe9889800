"""How soon trials start, and what that adds up to in a search of short trials."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from programs.bare import EPOCH
from table import HARNESS, HERE, Row, config, ratio, run, script_config

ROUNDS, TRIALS = 3, 64
_EPOCHS_TIMED = 100


def cold_start() -> float:
    """Return the seconds in which a new process comes to its first batch."""

    def once() -> float:
        began = time.time()
        return float(subprocess.check_output([sys.executable, "-m", "programs.bare", "0"], cwd=HERE)) - began

    return statistics.median(once() for _ in range(3))


def _side_by_side(*commands: list[Any]) -> float:
    """Return the seconds until the last of the commands has ended."""
    began = time.perf_counter()
    with tempfile.TemporaryFile() as output:
        processes = [
            subprocess.Popen(list(map(str, each)), cwd=HERE, stdout=output, stderr=output) for each in commands
        ]
        if any([process.wait() for process in processes]):  # noqa: C419 (all have to end)
            output.seek(0)
            sys.exit(output.read().decode())
    return time.perf_counter() - began


def _bare(epochs: int) -> float:
    return _side_by_side(*[[sys.executable, "-m", "programs.bare", epochs]] * 2)


def _ours(search: dict[str, Any]) -> float:
    (file := Path(os.environ["HARNESS_HOME"], "search.yaml")).write_text(json.dumps(search))
    return _side_by_side([HARNESS, "run", file, HERE, "--fresh"])


def _tuner(name: str, processes: int, epochs: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return _side_by_side(
            *[[sys.executable, "-m", "programs.tuners", name, TRIALS // processes, epochs, folder]] * processes
        )


def rows() -> Iterator[Row]:
    cold = cold_start()
    notes = run("tiny:Marked", 1, searcher={"name": "random", "max_trials": 12}, resources={"max_slots": 1})
    gaps = [first - end for end, first in zip(notes["shutdown"], notes["first batch"][1:], strict=False)]
    measure = "From one trial's last hook to the next one's first batch"
    yield Row(measure, f"a cold start, {cold:.1f} s", statistics.median(gaps) / cold, 0.1)

    searcher = {"name": "random", "max_trials": TRIALS}
    epochs = round(_EPOCHS_TIMED / (_bare(_EPOCHS_TIMED) - _bare(0)))  # as many as take a second on busy cores
    contestants: dict[str, Callable[[], float]] = {
        "class": lambda: _ours(config("tiny:Tiny", epochs * EPOCH, searcher=searcher)),
        "floor": lambda: _bare(TRIALS // 2 * epochs),
        "script": lambda: _ours(script_config(f"tiny_script.py {epochs}", searcher=searcher)),
        "Ray Tune": lambda: _tuner("Ray Tune", 1, epochs),
        "Optuna": lambda: _tuner("Optuna", 2, epochs),
    }
    rounds = [{name: seconds() for name, seconds in contestants.items()} for _ in range(ROUNDS)]
    floors = [each["floor"] for each in rounds]
    ratios = {name: ratio([each[name] for each in rounds], floors) for name in contestants}
    floor, peers = (
        f"two bare processes, {statistics.median(floors):.0f} s",
        {n: ratios[n] for n in ("Ray Tune", "Optuna")},
    )
    yield Row(f"{TRIALS} trials of one second, as a class", floor, ratios["class"], 1.1, peers)
    yield Row(f"{TRIALS} trials of one second, as a script", floor, ratios["script"], 1.3, peers)
