"""One job on an object store: `python -m harness.checkpoint.stores.transfer ACTION URL ARGUMENT...`.

fsspec's options come as a line of JSON on stdin, and then the files that earlier tries have reported as finished.
It tries once, gives up if it stalls, and prints the cause of a failure.
"""

import contextlib
import importlib
import json
import os
import re
import shutil
import signal
import sys
import threading
import uuid
from collections import Counter
from collections.abc import Iterable
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec

from harness.checkpoint.format.file_names import MANIFEST_FILE, is_uuid
from harness.checkpoint.format.script_folder import CHECKSUMS_FILE
from harness.checkpoint.stores.contract import (
    FINISHED,
    LONGEST_STALL_SECONDS,
    NOT_FOUND,
    STALL_VARIABLE,
    STALLED,
    partial_of,
)
from harness.checkpoint.stores.copiers import Copier, S3Copier, in_parallel
from harness.checkpoint.stores.watchdog import Watchdog
from harness.system.files import sync_tree
from harness.system.garbage import collect_rarely

_S3_CLIENT = {
    "connect_timeout": 10,
    "read_timeout": None,  # The watchdog knows better: this one's clock runs while the kernel is still sending.
    "retries": {"total_max_attempts": 2},  # whoever started this process does the retrying, by the clock
    "request_checksum_calculation": "when_required",  # Some servers other than Amazon's refuse the optional checksums.
    "response_checksum_validation": "when_required",  # or damage would pass for an outage. A resume checks every byte
}
_STEPS_FETCHED = 2  # the newest, and one in case that is not whole


class _Absent(Exception):
    pass


class _Journal:
    """Knows which files the tries of one transfer have finished. One counts only while neither copy has changed."""

    def __init__(self, reports: Iterable[str]) -> None:
        self._versions = dict(map(json.loads, reports))
        self._printing = threading.Lock()

    def __contains__(self, path: str) -> bool:
        return path in self._versions

    def is_finished(self, path: str, details: dict[str, Any], file: Path) -> bool:
        return path in self and file.is_file() and self._versions[path] == _versions_of(details, file)

    def report(self, path: str, details: dict[str, Any], file: Path) -> None:
        with self._printing:
            print(FINISHED + json.dumps([path, _versions_of(details, file)]), flush=True)


def _versions_of(details: dict[str, Any], file: Path) -> list[object]:
    """Identify the contents of an object and of its local copy. An object without an ETag never matches again."""
    etag = details.get("ETag") or details.get("etag") or uuid.uuid4().hex
    return [etag, details["size"], file.stat().st_size, file.stat().st_mtime_ns]


class _Jobs:
    """Has a method for each `Action`, which works on one folder of a store."""

    def __init__(self, store: Any, folder: str, journal: _Journal, watchdog: Watchdog) -> None:
        self._store = store
        self._folder = folder
        self._journal = journal
        self._watchdog = watchdog
        self._copier = S3Copier(store) if _is_s3(store) else Copier(store)

    def check(self) -> None:
        probe = f"{self._folder}/{uuid.uuid4()}.partial"
        try:
            self._store.pipe_file(probe, b"\n")
        except Exception as error:
            if isinstance(error, FileNotFoundError) or getattr(error, "status_code", None) == HTTPStatus.NOT_FOUND:
                raise OSError("there is no such bucket") from None
            raise
        self._store.rm_file(probe)

    def upload(self, local: str) -> None:
        """Upload a folder. The file that lists the others goes last, so a folder that has it is whole."""

        def send(file: Path) -> None:
            self._upload_file(file, f"{self._folder}/{file.relative_to(local).as_posix()}")

        self._abort_unfinished_uploads(self._folder)  # which an earlier try may have left
        files = {file for file in Path(local).rglob("*") if file.is_file()}
        last = files & {Path(local, MANIFEST_FILE), Path(local, CHECKSUMS_FILE)}
        in_parallel(send, sorted(files - last), self._copier.file_threads)
        for file in sorted(last):
            send(file)

    def download(self, local: str) -> None:
        self._fetch(self._objects(), Path(local))

    def download_newest(self, local: str) -> None:
        """Download a checkpoint, or only the last steps of a folder of them."""
        names = self._objects()
        subfolders = {name.partition("/")[0] for name in names if "/" in name}
        steps = {name for name in subfolders if re.search(r"\d", name)}
        if any(name in (MANIFEST_FILE, "state_dict.pth") for name in names):
            steps = set()
        positions = {}
        for step in steps:
            with contextlib.suppress(ValueError):  # A step with a damaged manifest comes too, to be named as such.
                positions[step] = self._position_of(step, has_manifest=f"{step}/{MANIFEST_FILE}" in names)
        older = sorted(positions, key=positions.__getitem__)[:-_STEPS_FETCHED] if any(positions.values()) else []
        self._fetch([name for name in names if name.partition("/")[0] not in older], Path(local))

    def delete(self, *checkpoints: str) -> None:
        """Delete these checkpoints, or the whole folder if none is named."""
        for doomed in [f"{self._folder}/{name}" for name in checkpoints] or [self._folder]:
            for path in sorted(self._store.find(doomed), key=lambda path: not path.endswith(MANIFEST_FILE)):
                self._store.rm_file(path)
            self._abort_unfinished_uploads(doomed)

    def measure(self) -> None:
        """Print the bytes that each checkpoint under the folder has, by its uuid."""
        sizes: Counter[str] = Counter()
        found = self._store.find(self._folder, detail=True)
        if not found:
            with contextlib.suppress(FileNotFoundError):
                self._store.info(self._folder)  # a listing hides a refusal, and this does not
        for path, details in found.items():
            if name := next(filter(is_uuid, path.removeprefix(self._folder).split("/")), None):
                sizes[name] += details["size"]
        print(json.dumps(sizes))

    def _upload_file(self, file: Path, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            if path in self._journal and self._journal.is_finished(path, self._store.info(path), file):
                return
        self._copier.put(file, path)
        details = self._store.info(path)
        if details["size"] != file.stat().st_size:
            raise OSError(f"{file.name} arrived with {details['size']:,} of its {file.stat().st_size:,} bytes")
        self._journal.report(path, details, file)

    def _download_file(self, path: str, file: Path) -> None:
        details = self._store.info(path)
        if not self._journal.is_finished(path, details, file):
            file.parent.mkdir(parents=True, exist_ok=True)
            self._copier.get(path, details, file)
            self._journal.report(path, details, file)

    def _position_of(self, step: str, has_manifest: bool) -> list[int]:
        if has_manifest:
            manifest = json.loads(self._store.cat_file(f"{self._folder}/{step}/{MANIFEST_FILE}"))
            return [manifest.get("progress", {}).get("batches", 0)]
        return [] if is_uuid(step) else [int(digits) for digits in re.findall(r"\d+", step)]

    def _abort_unfinished_uploads(self, folder: str) -> None:
        """Abort multipart uploads, whose parts S3 would keep, unseen and billed. Other stores drop theirs in time."""
        if not _is_s3(self._store):
            return
        call, (bucket, _, prefix) = self._store.call_s3, folder.partition("/")
        with contextlib.suppress(OSError):  # not every server or role allows it
            for each in call("list_multipart_uploads", Bucket=bucket, Prefix=f"{prefix}/").get("Uploads", ()):
                call("abort_multipart_upload", Bucket=bucket, Key=each["Key"], UploadId=each["UploadId"])

    def _objects(self) -> list[str]:
        """List the objects, relative to the folder. An empty name means that the folder is itself a file."""
        try:
            paths = [path for path in self._store.find(self._folder) if not path.endswith("/")]
        except FileNotFoundError:
            paths = []
        if not paths:
            try:
                self._store.info(self._folder)  # a listing hides a refusal, and this does not
            except FileNotFoundError:
                raise _Absent from None
        names = [path.removeprefix(self._folder).lstrip("/") for path in paths]
        return [name for name in names if ".." not in PurePosixPath(name).parts]

    def _fetch(self, names: list[str], local: Path) -> None:
        """Fill the partial folder, and rename it. If this fails, that folder stays for the next try."""
        partial, own_name = partial_of(local), PurePosixPath(self._folder).name
        files = {f"{self._folder}/{name}".rstrip("/"): partial / (name or own_name) for name in names}
        partial.mkdir(parents=True, exist_ok=True)
        with self._watchdog.paused():
            for leftover in set(filter(Path.is_file, partial.rglob("*"))) - set(files.values()):
                leftover.unlink()
        in_parallel(lambda path: self._download_file(path, files[path]), files, self._copier.file_threads)
        with self._watchdog.paused():
            sync_tree(partial)
            shutil.rmtree(local, ignore_errors=True)
            partial.rename(local)


def _is_s3(store: Any) -> bool:
    return hasattr(store, "call_s3")


def _connect(url: str, options: dict[str, Any]) -> tuple[Any, str]:
    """Return the store and the folder in it. Its library retries only briefly, so that a failure keeps its cause."""
    if url.startswith("s3:"):
        options |= {"config_kwargs": _S3_CLIENT}
    elif url.startswith("az:"):  # adlfs has no option for this, and would wait for a minute.
        importlib.import_module("azure.storage.blob.aio").ExponentialRetry.get_backoff_time = lambda *_: 0.5
    store, folder = fsspec.core.url_to_fs(url, use_listings_cache=False, **options)
    store.retries = 2
    return store, folder.rstrip("/")


def _main(action: str, url: str, *arguments: str) -> int:
    for number in (signal.SIGINT, signal.SIGTERM):  # they pause a trial, which then needs its upload
        signal.signal(number, signal.SIG_IGN)
    stall_seconds = float(os.environ.get(STALL_VARIABLE, LONGEST_STALL_SECONDS))

    def give_up() -> None:
        try:
            print(f"{STALLED}, and no bytes moved for {stall_seconds:g} seconds", flush=True)
        finally:
            os._exit(1)  # The main thread is stuck in the store's library.

    watchdog = Watchdog(stall_seconds, give_up)
    try:
        store, folder = _connect(url, json.loads(sys.stdin.readline()))
        getattr(_Jobs(store, folder, _Journal(sys.stdin), watchdog), action)(*arguments)
    except _Absent:
        return NOT_FOUND
    except Exception as error:
        print(str(error) or type(error).__name__)
        return 1
    return 0


if __name__ == "__main__":
    collect_rarely()
    sys.exit(_main(*sys.argv[1:]))
