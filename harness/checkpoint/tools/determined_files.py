"""Adds Determined's `state_dict.pth` and its companions to a checkpoint's folder, beside our own files."""

import os
import tempfile
from pathlib import Path


def add_determineds_files(folder: Path, trust_pickle: bool) -> None:
    from harness.checkpoint.restore.opening import open_checkpoint  # imports torch
    from harness.checkpoint.tools.export import export

    saved = open_checkpoint(folder)
    pickled = saved.manifest.pickled if saved.manifest else []
    # Such state needs the trial's classes, and would keep `torch.load` from opening the weights.
    saved.parts = {
        name: part
        for name, part in saved.parts.items()
        if not (name.startswith(("callbacks/", "extras")) and any(name in place for place in pickled))
    }
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        export(saved, exported := Path(scratch, "export"), "determined", trust_pickle)
        for entry in sorted(exported.iterdir(), key=lambda each: each.name == "state_dict.pth"):
            if not os.path.lexists(folder / entry.name):
                entry.rename(folder / entry.name)
