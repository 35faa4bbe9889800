"""`harness tensorboard`: the trials of some experiments, side by side."""

import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from harness.cli.common import options
from harness.cli.common.connecting import connect
from harness.errors import HarnessError
from harness.service.connection import Reader
from harness.service.queries import trials

_SECONDS_BETWEEN_LOOKS = 2


@click.command()
@click.argument("experiment_ids", metavar="EXPERIMENT...", nargs=-1, required=True, type=options.ID)
@click.option("--port", type=click.IntRange(0, 65535), help="Left out, 6006 or the next free one.")
@click.option("--host", default="127.0.0.1", show_default=True, help="Whoever reaches it sees the metrics.")
def tensorboard(experiment_ids: tuple[int, ...], port: int | None, host: str) -> None:
    """Serve TensorBoard for all trials of these experiments, until Ctrl-C."""
    connection = connect()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # TensorBoard gets a folder of links, since an experiment's own folder also holds its code and data.
    with tempfile.TemporaryDirectory(prefix="harness-tensorboard-") as folder:
        _link_trials(connection, experiment_ids, Path(folder))
        # Only TensorBoard's Python loader honours the marks by which a resume drops what a dead attempt wrote.
        flags = [f"--logdir={folder}", f"--host={host}", "--load_fast=false"]
        if port is not None:
            flags.append(f"--port={port}")
        server = subprocess.Popen([sys.executable, "-P", "-m", "tensorboard.main", *flags])
        try:
            while not _has_ended(server):
                _link_trials(connection, experiment_ids, Path(folder))
        finally:
            server.terminate()
            server.wait()
    if server.returncode:
        raise HarnessError(f"TensorBoard ended with code {server.returncode}. Its message is above.")


def _has_ended(server: "subprocess.Popen[bytes]") -> bool:
    try:
        server.wait(_SECONDS_BETWEEN_LOOKS)
    except subprocess.TimeoutExpired:
        return False
    return True


def _link_trials(reader: Reader, experiment_ids: tuple[int, ...], folder: Path) -> None:
    for experiment_id in experiment_ids:
        for trial_id, target in reader.query(trials.tensorboard_folders, experiment_id).items():
            link = folder / f"experiment-{experiment_id}" / f"trial-{trial_id}"
            if target.exists() and not link.is_symlink():
                link.parent.mkdir(exist_ok=True)
                link.symlink_to(target)
