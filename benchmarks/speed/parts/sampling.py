"""What the samples of speed and resources cost."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from table import Row

from harness.executors.sampling import sample_in_the_background

SECONDS = 30
WITH_WORKERS = f"""
import os, time
ballast = b"x" * 2**30
os.fork(), os.fork()
end = time.monotonic() + {SECONDS}
while time.monotonic() < end:
    time.sleep(0.01)
"""


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder, subprocess.Popen([sys.executable, "-c", WITH_WORKERS]) as tree:
        began, busy = time.monotonic(), time.process_time()
        sample_in_the_background(Path(folder, "samples.jsonl"), tree.pid, [])
        tree.wait()
        share = (time.process_time() - busy) / (time.monotonic() - began)
    yield Row("Processor time for sampling four processes with 1 GB", "the wall time", share, 0.01)
