"""What attaching to a script's own loop adds to a step."""

import statistics
from collections.abc import Iterator

from table import HERE, Row, notes_of, ratio, script_config

from harness import client


def rows() -> Iterator[Row]:
    for loop in ("transformers", "Lightning", "Loop"):
        (turns,) = notes_of(client.create_experiment(script_config(f"programs/attached.py {loop}"), HERE))["turns"]
        attached, alone = zip(*turns[1:], strict=True)
        floor = f"the script alone, {statistics.median(alone) * 1e3:.0f} ms"
        yield Row(f"Time per step, small transformer, attached to {loop}", floor, ratio(attached, alone), 1.02)
