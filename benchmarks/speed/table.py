"""What the parts share: running one of the `programs` through the real scheduler, and a row of the table."""

import json
import statistics
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import client

HERE = Path(__file__).parent
HARNESS = str(Path(sys.executable).with_name("harness"))
Notes = dict[str, list[Any]]


def config(trial: str, batches: int, **keys: Any) -> dict[str, Any]:
    searcher = {"name": "single", "metric": "loss", "max_length": {"batches": batches}} | keys.pop("searcher", {})
    return {"entrypoint": f"programs.{trial}", "searcher": searcher, "max_restarts": 0, **keys}


def script_config(command: str, **keys: Any) -> dict[str, Any]:
    searcher = {"name": "single", "metric": "loss"} | keys.pop("searcher", {})
    return {"entrypoint": f"python {command}", "searcher": searcher, "max_restarts": 0, **keys}


def on_ranks(backend: str | None) -> dict[str, Any]:
    """Return the keys for two ranks of that backend, or for one process."""
    return {"resources": {"slots_per_trial": 2}, "runtime": {"backend": backend}} if backend else {}


def notes_of(experiment: client.Experiment) -> Notes:
    """Wait until the experiment has completed, and return what its trials noted."""
    if experiment.wait() != "COMPLETED":
        sys.exit("\n".join(line for trial in experiment.list_trials() for line in trial.iter_logs()))
    found: Notes = {}
    for trial in experiment.describe()["trials"]:
        for name, value in map(json.loads, Path(trial["working_folder"], "notes.jsonl").read_text().splitlines()):
            found.setdefault(name, []).append(value)
    return found


def run(trial: str, batches: int, **keys: Any) -> Notes:
    return notes_of(client.create_experiment(config(trial, batches, **keys), HERE))


def ratio(times: Sequence[float], floors: Sequence[float]) -> float:
    """Return the median over the rounds, each against the floor that was measured beside it."""
    return statistics.median(time / floor for time, floor in zip(times, floors, strict=False))


@dataclass(frozen=True)
class Row:
    measure: str
    floor: str
    ours: float
    target: float
    peers: Mapping[str, float] | None = None

    def __str__(self) -> str:
        peers = "; ".join(f"{name} {value:.3g}x" for name, value in (self.peers or {}).items())
        met = "yes" if self.ours <= self.target else "no"
        return f"| {self.measure} | {self.floor} | {peers} | {self.ours:.3g}x | {self.target:g}x | {met} |"
