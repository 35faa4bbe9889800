"""A checkpoint of 1 GB on its way to and from an S3 server on loopback. It needs `weed`, `s5cmd` and `rclone`."""

import contextlib
import filecmp
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
import psutil
from table import Row, ratio

from harness.checkpoint.stores.remote import Action, Remote, Runner
from harness.system.files import sync_tree

UPLOAD_ROUNDS, DOWNLOAD_ROUNDS = 3, 5
BYTES = 1_000_000_000
PORT = 8333
ENDPOINT, KEY, SECRET = f"http://127.0.0.1:{PORT}", "bench-access-key", "bench-secret-key"
ACCESS = {"endpoint_url": ENDPOINT, "key": KEY, "secret": SECRET}
ENVIRONMENT = {
    "PATH": os.environ["PATH"],
    "AWS_ENDPOINT_URL": ENDPOINT,
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
S3FS = """
import sys, s3fs
source, target = sys.argv[1:]
store = s3fs.S3FileSystem(config_kwargs={"request_checksum_calculation": "when_required"})
(store.get if "://" in source else store.put)(f"{source}/", target, recursive=True, chunksize=16 << 20)
"""


def ours(source: str, target: str) -> None:
    action: Action = "download" if "://" in source else "upload"
    url, local = (source, target) if action == "download" else (target, source)
    Runner(environment=ENVIRONMENT).run(action, Remote(url=url, access=ACCESS), local)


def _plain(command: list[str], target: str) -> None:
    """Run a plain client. What it downloads is then flushed to disk, as ours is."""
    subprocess.run(command, env=ENVIRONMENT, check=True, stdout=subprocess.DEVNULL)
    if "://" not in target:
        sync_tree(Path(target))


def s5cmd(source: str, target: str) -> None:
    _plain(["s5cmd", "--endpoint-url", ENDPOINT, "cp", "--part-size=16", f"{source}/*", f"{target}/"], target)


def rclone(source: str, target: str) -> None:
    places = [place.replace("s3://", ":s3:") for place in (source, target)]
    server = "--config=", "--s3-provider=SeaweedFS", "--s3-env-auth", f"--s3-endpoint={ENDPOINT}"
    tuning = "--s3-chunk-size=16M", "--s3-upload-cutoff=16M", "--s3-disable-checksum", "--ignore-checksum"
    _plain(["rclone", "copy", *server, *tuning, "--s3-no-check-bucket", "--no-check-dest", *places], target)


def s3fs(source: str, target: str) -> None:
    _plain([sys.executable, "-c", S3FS, source, target], target)


CLIENTS: list[Callable[[str, str], None]] = [ours, s5cmd, rclone, s3fs]


def _wait_for(port: int) -> None:
    for _ in range(600):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.1)
    sys.exit(f"SeaweedFS did not open port {port} within a minute.")


@contextlib.contextmanager
def s3_server(folder: Path) -> Iterator[Any]:
    """Run SeaweedFS with its data in a new folder, and yield a file system on it."""
    if [name for name, status in psutil.net_if_stats().items() if status.isup] != ["lo"]:
        sys.exit("The transfers are measured in a network namespace with only loopback. Use `make bench`.")
    folder.mkdir()
    identity = {"name": "bench", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "identities.json").write_text(json.dumps({"identities": [identity]}))
    command = [
        *("weed", f"-logdir={folder}", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-master.telemetry=false", "-master.peers=none", "-volume.max=100", "-volume.minFreeSpace=0.001"),
        *("-s3", f"-s3.port={PORT}", "-s3.port.iceberg=0", "-s3.config=identities.json"),
    ]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            _wait_for(PORT)
            yield fsspec.filesystem("s3", use_listings_cache=False, **ACCESS)
        finally:
            server.kill()


def write_checkpoint(folder: Path) -> None:
    folder.mkdir()
    with (folder / "rank-0.safetensors").open("wb") as file:
        file.writelines(os.urandom(BYTES // 100) for _ in range(100))
    (folder / "manifest.json").write_bytes(os.urandom(100_000))


def _seconds_of(transfer: Callable[[], None]) -> float:
    os.sync()  # Otherwise this transfer would wait for the disk to take the previous one's bytes.
    start = time.perf_counter()
    transfer()
    return time.perf_counter() - start


def _row(measure: str, seconds: dict[str, list[float]]) -> Row:
    fastest, *others = sorted(seconds.keys() - {"ours"}, key=lambda name: statistics.median(seconds[name]))
    floor = seconds[fastest]
    peers = {name: ratio(seconds[name], floor) for name in others}
    return Row(measure, f"{fastest}, {statistics.median(floor):.2f} s", ratio(seconds["ours"], floor), 1.2, peers)


def _in_turn(number: int) -> list[Callable[[str, str], None]]:
    """Return the clients in the order of this round, which begins with another one than the round before."""
    first = number % len(CLIENTS)
    return CLIENTS[first:] + CLIENTS[:first]


def _time_uploads(checkpoint: Path) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {client.__name__: [] for client in CLIENTS}
    for number in range(UPLOAD_ROUNDS):
        for client in _in_turn(number):
            url = f"s3://bucket/{client.__name__}-{number}"
            seconds[client.__name__].append(_seconds_of(partial(client, str(checkpoint), url)))
    return seconds


def _time_downloads(checkpoint: Path) -> dict[str, list[float]]:
    """Time each client's download of its own first upload, and check once that it equals the checkpoint."""
    seconds: dict[str, list[float]] = {client.__name__: [] for client in CLIENTS}
    copy, names = checkpoint.with_name("copy"), [file.name for file in checkpoint.iterdir()]
    for number in range(DOWNLOAD_ROUNDS):
        for client in _in_turn(number):
            url = f"s3://bucket/{client.__name__}-0"
            seconds[client.__name__].append(_seconds_of(partial(client, url, str(copy))))
            if number == 0 and filecmp.cmpfiles(checkpoint, copy, names, shallow=False)[0] != names:
                sys.exit(f"{client.__name__} did not bring the checkpoint back as it was.")
            shutil.rmtree(copy)
    return seconds


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory(prefix="bench-") as folder, s3_server(Path(folder, "server")) as store:
        write_checkpoint(checkpoint := Path(folder, "checkpoint"))
        store.mkdir("bucket")
        for name in "abc":  # SeaweedFS takes seconds over one of a bucket's first writes.
            store.pipe_file(f"bucket/warm-up/{name}", b"a")
        yield _row("Upload of 1 GB to S3", _time_uploads(checkpoint))
        yield _row("Download of 1 GB from S3, until it is durable", _time_downloads(checkpoint))
