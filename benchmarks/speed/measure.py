"""`make bench`: us, the peers and the physical floor, side by side. Arguments choose among the parts."""

import importlib
import os
import platform
import sys
import tempfile
from importlib.metadata import version

import psutil

PARTS = (
    *("stepping", "attaching", "saving", "restoring", "recovering", "starting"),
    *("transferring", "commands", "scaling", "sampling", "growth"),
)

if __name__ == "__main__":
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "HARNESS_SLOTS": "2"}
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    memory = f"{psutil.virtual_memory().total / 1e9:.0f} GB"
    software = f"Python {platform.python_version()}, torch {version('torch')}"
    print(f"{platform.machine()}, {os.cpu_count()} cores, {memory}, {software}\n")
    print("| Measure | Floor | Peers | Ours | Target | Met |\n|---|---|---|---|---|---|", flush=True)
    for name in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory(prefix="bench-") as folder:
            os.environ["HARNESS_HOME"] = folder
            for row in importlib.import_module(f"parts.{name}").rows():
                print(row, flush=True)
