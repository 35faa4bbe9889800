"""What the runtime adds to a step."""

import json
import os
import statistics
import subprocess
from collections.abc import Iterator
from pathlib import Path

from references import EPOCH, TURNS
from table import HERE, Row, ratio, run


def _ratio(turns: list[list[float]]) -> float:
    return ratio(*zip(*turns[1:], strict=True))


def _peer(name: str) -> float:
    home = Path(os.environ["HARNESS_HOME"])
    (home / "determined").mkdir(exist_ok=True)
    command = [os.environ["PEERS_PYTHON"], "peers.py", name]
    done = subprocess.run(
        command, cwd=HERE, env=os.environ | {"XDG_DATA_HOME": str(home)}, capture_output=True, check=True
    )
    return _ratio(json.loads(done.stdout.splitlines()[-1]))


def rows() -> Iterator[Row]:
    (turns,) = run("Alternating", EPOCH * TURNS)["turns"]
    floor = f"a bare loop, {statistics.median(bare for _, bare in turns) / EPOCH * 1e6:.0f} µs"
    peers = {name: _peer(name) for name in ("Ignite", "Determined", "Lightning") if "PEERS_PYTHON" in os.environ}
    yield Row("Time per step, tiny MLP, batch 8, loss recorded", floor, _ratio(turns), 1.03, peers)
    memory = run("Marked", 100_000)["memory"]
    yield Row("Memory after 100,000 steps", f"after 10,000, {memory[0] / 1e6:.0f} MB", memory[-1] / memory[0], 1.02)
