"""The made-up results that every dashboard is given. Run in the peers' Python, it stores them in the peers' ways."""

import math
import random
import sys
from collections.abc import Iterator
from pathlib import Path

TRIALS, STEPS = 1000, 100


def losses(trial: int, steps: int) -> Iterator[float]:
    draw = random.Random(trial)
    floor = draw.random()
    return (floor + math.exp(-5 * step / steps) + draw.gauss(0, 0.02) for step in range(steps))


def store_for_the_peers(folder: Path) -> None:
    import optuna
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.event_file_writer import EventFileWriter
    from trackio.sqlite_storage import SQLiteStorage

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(storage=f"sqlite:///{folder}/optuna.db")
    space: dict[str, optuna.distributions.BaseDistribution] = {
        "lr": optuna.distributions.FloatDistribution(1e-5, 1e-1, log=True)
    }
    for trial in range(TRIALS):
        curve, params = list(losses(trial, STEPS)), {"lr": 10 ** random.Random(trial).uniform(-5, -1)}
        steps = dict(enumerate(curve))
        study.add_trial(
            optuna.trial.create_trial(params=params, distributions=space, value=curve[-1], intermediate_values=steps)
        )
        SQLiteStorage.bulk_log(
            "search", f"trial-{trial}", [{"loss": loss} for loss in curve], list(steps), config=params
        )
        writer = EventFileWriter(str(folder / "tensorboard" / f"trial-{trial}"))
        for step, loss in steps.items():
            writer.add_event(
                Event(wall_time=step, step=step, summary={"value": [{"tag": "loss", "simple_value": loss}]})
            )
        writer.close()


if __name__ == "__main__":
    store_for_the_peers(Path(sys.argv[1]))
