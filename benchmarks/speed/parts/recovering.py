"""What a kill costs: the training since the last checkpoint, and the time until the next batch."""

import itertools
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from programs.bare import EPOCH
from table import HERE, Row, config, notes_of, script_config

from harness import client
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.events import CheckpointSaved
from parts.starting import cold_start

KILLS = 7


def _training_lost(size: str, **data: Any) -> Iterator[Row]:
    """Work out from a calm run's times what a kill at a random moment would lose, and what its saves have cost."""
    experiment = client.create_experiment(config("large:LeftAlone", 10**9, data=data), HERE)
    (timeline,) = notes_of(experiment)["timeline"]
    times, counts = zip(*timeline, strict=True)
    saved = _saved_batches(experiment.list_trials()[0].describe()["working_folder"])[: counts[-1]]
    usual = statistics.median(later - earlier for earlier, later in itertools.pairwise(times))
    # A save begins at the end of a batch, and counts from the first batch that has seen its event.
    windows = [(batches - 1, counts.index(number)) for number, batches in enumerate(saved, start=1)]
    cost = statistics.median(times[end] - times[begin] - usual * (end - begin) for begin, end in windows[1:])
    writing = statistics.median(times[end] - times[begin] for begin, end in windows[1:])
    period = (times[windows[-1][0]] - times[windows[0][0]]) / (len(windows) - 1)
    lost, best = period / 2 + writing, 100 * cost / 2 + writing
    floor = f"the best period for a cost of {cost * 1e3:.0f} ms, which loses {best:.1f} s"
    yield Row(f"Training lost for each kill, {size}", floor, lost / best, 2)
    yield Row(f"Training that those checkpoints cost, every {period:.0f} s", "the wall time", cost / period, 0.01)


def _saved_batches(working_folder: str) -> list[int]:
    events = AttemptFolder(Path(working_folder).with_name("attempt-1")).read_events(0)[0]
    return [event.batches for event in events if isinstance(event, CheckpointSaved)]


def _seconds_to_restart(killed: dict[str, Any]) -> float:
    notes = notes_of(
        client.create_experiment(killed | {"max_restarts": 1, "min_checkpoint_period": {"batches": EPOCH}}, HERE)
    )
    return statistics.median(
        float(first - at) for at, first in zip(notes["killed"], notes["first batch"][1:], strict=True)
    )


def rows() -> Iterator[Row]:
    yield from _training_lost("10 MB", tensors=24, elements=104_000, saves=12)
    yield from _training_lost("1 GB", tensors=252, elements=1_000_000, saves=3)
    cold = cold_start()
    kinds = {
        "class": config("tiny:Killed", (KILLS + 1) * EPOCH),
        "script": script_config(f"tiny_script.py {KILLS + 1} --killed"),
    }
    for kind, killed in kinds.items():
        floor = f"a cold start, {cold:.1f} s"
        yield Row(f"From a kill to the next batch, as a {kind}", floor, _seconds_to_restart(killed) / cold, 0.2)
