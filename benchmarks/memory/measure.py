"""Peak memory per rank while saving and resuming, against that of training. Linux only; needs 6 GB of memory."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

HARNESS = Path(sys.executable).with_name("harness")
Layout = tuple[str, int]
# Each is trained, and then resumed from the checkpoint of the second.
CASES: list[tuple[Layout, Layout, int | None]] = [
    (("ddp", 2), ("ddp", 2), None),
    (("zero", 2), ("zero", 2), None),
    (("fsdp", 2), ("fsdp", 2), None),
    (("fsdp", 2), ("fsdp", 2), 0),
    (("fsdp", 3), ("ddp", 2), None),
    (("zero", 3), ("fsdp", 2), None),
]


def harness(home: Path, *arguments: str) -> str:
    environment = os.environ | {"HARNESS_HOME": str(home), "HARNESS_SLOTS": "3", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run([HARNESS, *arguments], env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


def train(home: Path, layout: Layout, save_on_rank: int | None, notes: Path) -> str:
    """Returns the experiment's id."""
    config = {
        "entrypoint": "model_def:Large",
        "data": {"notes": str(notes)},
        "hyperparameters": {"global_batch_size": 6},
        "searcher": {"name": "single", "metric": "loss", "max_length": {"batches": 100}},
        "scheduling_unit": 4,
        "resources": {"slots_per_trial": layout[1]},
        "runtime": {"backend": layout[0]},
        "checkpoint_storage": {"save_on_rank": save_on_rank},
    }
    file = notes.with_suffix(".yaml")
    file.write_text(json.dumps(config))
    return harness(home, "run", str(file), str(Path(__file__).parent), "--fresh").split()[2]


def largest(notes: Path, phase: str, key: str = "peak") -> Any:
    rows = map(json.loads, notes.read_text().splitlines())
    return max(row[key] for row in rows if row["phase"] == phase)


def measure(layout: Layout, saver: Layout, save_on_rank: int | None) -> str:
    with tempfile.TemporaryDirectory() as folder:
        home, ours, theirs = (Path(folder, name) for name in ("home", "ours", "theirs"))
        experiment = train(home, layout, save_on_rank, ours)
        if saver != layout:
            experiment = train(home, saver, save_on_rank, theirs)
        size = json.loads(harness(home, "checkpoint", "list", experiment, "--json"))[0]["size"]
        changes = f"runtime.backend={layout[0]}", f"resources.slots_per_trial={layout[1]}", f"data.notes={ours}"
        overrides = (f"--config={change}" for change in (*changes, "searcher.max_length.batches=200"))
        harness(home, "experiment", "continue", experiment, *overrides)
        harness(home, "experiment", "wait", experiment)
        training = largest(ours, "trained")
        cells = [
            "{} {}".format(*layout) + ("" if save_on_rank is None else ", `save_on_rank`"),
            "{} {}".format(*saver),
            f"{training / 1e6:,.0f} MB",
            *(f"{largest(ours, phase) / training:.2f}" for phase in ("saved", "restored", "resumed")),
            f"{largest(ours, 'restored', 'read') / size:.2f}",
        ]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    print("| Ranks | Resumed from | Training | Saving | Restoring | Restoring and training on | Share read |")
    print("|---" * 7 + "|")
    for case in CASES:
        print(measure(*case), flush=True)
