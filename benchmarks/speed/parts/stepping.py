"""What the runtime adds to a step."""

import json
import os
import statistics
import subprocess
from collections.abc import Iterator
from pathlib import Path

from programs import transformer
from programs.bare import EPOCH, TURNS
from table import HERE, Row, on_ranks, ratio, run


def _ratio(turns: list[list[float]]) -> float:
    return ratio(*zip(*turns[1:], strict=True))


def _peer(name: str) -> float:
    home = Path(os.environ["HARNESS_HOME"])
    (home / "determined").mkdir(exist_ok=True)
    command = [os.environ["DETERMINED_PYTHON"], "-m", "programs.trainers", name]
    done = subprocess.run(
        command, cwd=HERE, env=os.environ | {"XDG_DATA_HOME": str(home)}, capture_output=True, check=True
    )
    return _ratio(json.loads(done.stdout.splitlines()[-1]))


def rows() -> Iterator[Row]:
    (turns,) = run("tiny:Alternating", EPOCH * TURNS)["turns"]
    floor = f"a bare loop, {statistics.median(bare for _, bare in turns) / EPOCH * 1e6:.0f} µs"
    peers = {name: _peer(name) for name in ("Ignite", "Determined", "Lightning") if "DETERMINED_PYTHON" in os.environ}
    yield Row("A step of the tiny model", floor, _ratio(turns), 1.02, peers)
    for backend, plain in (("ddp", "DDP"), ("fsdp", "FSDP2")):
        (turns,) = run("transformer:Transformer", transformer.EPOCH * TURNS // 2, **on_ranks(backend))["turns"]
        floor = f"plain {plain}, {statistics.median(bare for _, bare in turns) / transformer.EPOCH * 1e3:.0f} ms"
        yield Row(f"A step of a small transformer on 2 ranks, `{backend}`", floor, _ratio(turns), 1)
    memory = run("tiny:Marked", 100_000)["memory"]
    yield Row("Memory after 100,000 steps", f"after 10,000, {memory[0] / 1e6:.0f} MB", memory[-1] / memory[0], 1.02)
