"""One job on an object store: `python -m harness.checkpoint.stores.transfer ACTION URL ARGUMENT...`.

fsspec's options come as JSON on stdin. It tries once, and prints the cause of a failure.
"""

import contextlib
import json
import re
import shutil
import signal
import sys
import uuid
from collections import Counter
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec

from harness.checkpoint.format.manifest import MANIFEST_FILE
from harness.checkpoint.stores.local import is_uuid
from harness.checkpoint.stores.remote import NOT_FOUND
from harness.files import sync_tree
from harness.garbage import collect_rarely

_S3_CLIENT = {
    "connect_timeout": 10,
    "read_timeout": 60,
    "retries": {"total_max_attempts": 2},  # whoever started this process does the retrying, by the clock
    "response_checksum_validation": "when_required",  # or damage would pass for an outage. A resume checks every byte
}
_STEPS_FETCHED = 2  # the newest, and one in case that is not whole


class _Absent(Exception):
    pass


def check(store: Any, folder: str) -> None:
    probe = f"{folder}/{uuid.uuid4()}.partial"
    try:
        store.pipe_file(probe, b"\n")
    except FileNotFoundError:
        raise OSError("there is no such bucket") from None
    store.rm_file(probe)


def upload(store: Any, folder: str, local: str) -> None:
    """Upload a folder. The manifest goes last, so a folder that has one is whole."""
    files = sorted((file for file in Path(local).rglob("*") if file.is_file()), key=Path(local, MANIFEST_FILE).__eq__)
    for file in files:
        target = f"{folder}/{file.relative_to(local).as_posix()}"
        store.put_file(str(file), target)
        if (size := store.info(target)["size"]) != file.stat().st_size:
            raise OSError(f"{file.name} arrived with {size:,} of its {file.stat().st_size:,} bytes")


def download(store: Any, folder: str, local: str) -> None:
    _fetch(store, folder, _objects(store, folder), Path(local))


def download_newest(store: Any, folder: str, local: str) -> None:
    """Download a checkpoint, or only the last steps of a folder of them."""
    names = _objects(store, folder)
    subfolders = {name.partition("/")[0] for name in names if "/" in name}
    steps = {name for name in subfolders if re.search(r"\d", name)}
    if any(name in (MANIFEST_FILE, "state_dict.pth") for name in names):
        steps = set()

    def position(step: str) -> list[int]:
        if f"{step}/{MANIFEST_FILE}" in names:
            manifest = json.loads(store.cat_file(f"{folder}/{step}/{MANIFEST_FILE}"))
            return [manifest.get("progress", {}).get("batches", 0)]
        return [] if is_uuid(step) else [int(digits) for digits in re.findall(r"\d+", step)]

    is_ranked = any(map(position, steps))
    older = set(sorted(steps, key=position)[:-_STEPS_FETCHED]) if is_ranked else set()
    _fetch(store, folder, [name for name in names if name.partition("/")[0] not in older], Path(local))


def delete(store: Any, folder: str, *checkpoints: str) -> None:
    """Delete these checkpoints, or the whole folder if none is named."""
    for doomed in [f"{folder}/{name}" for name in checkpoints] or [folder]:
        for path in sorted(store.find(doomed), key=lambda path: not path.endswith(MANIFEST_FILE)):
            store.rm_file(path)
        if hasattr(store, "call_s3"):
            _abort_unfinished_uploads(store, doomed)


def measure(store: Any, folder: str) -> None:
    """Print the bytes that each checkpoint under the folder has, by its uuid."""
    sizes: Counter[str] = Counter()
    found = store.find(folder, detail=True)
    if not found:
        with contextlib.suppress(FileNotFoundError):
            store.info(folder)  # a listing hides a refusal, and this does not
    for path, details in found.items():
        if name := next(filter(is_uuid, path.removeprefix(folder).split("/")), None):
            sizes[name] += details["size"]
    print(json.dumps(sizes))


def _abort_unfinished_uploads(store: Any, folder: str) -> None:
    """Abort multipart uploads, whose parts S3 would keep, unseen and billed."""
    bucket, _, prefix = folder.partition("/")
    with contextlib.suppress(OSError):  # not every server or role allows it
        for each in store.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=f"{prefix}/").get("Uploads", ()):
            store.call_s3("abort_multipart_upload", Bucket=bucket, Key=each["Key"], UploadId=each["UploadId"])


def _objects(store: Any, folder: str) -> list[str]:
    """List the objects, relative to the folder. An empty name means that the folder is itself a file."""
    try:
        paths = [path for path in store.find(folder) if not path.endswith("/")]
    except FileNotFoundError:
        paths = []
    if not paths:
        try:
            store.info(folder)  # a listing hides a refusal, and this does not
        except FileNotFoundError:
            raise _Absent from None
    names = [path.removeprefix(folder).lstrip("/") for path in paths]
    return [name for name in names if ".." not in PurePosixPath(name).parts]


def _fetch(store: Any, folder: str, names: list[str], local: Path) -> None:
    partial = local.with_name(f"{local.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        for name in names:
            target = partial / (name or PurePosixPath(folder).name)
            target.parent.mkdir(parents=True, exist_ok=True)
            store.get_file(f"{folder}/{name}".rstrip("/"), str(target))
        sync_tree(partial)
        shutil.rmtree(local, ignore_errors=True)
        partial.rename(local)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _main(action: str, url: str, *arguments: str) -> int:
    for number in (signal.SIGINT, signal.SIGTERM):  # they pause a trial, which then needs its upload
        signal.signal(number, signal.SIG_IGN)
    jobs: list[Callable[..., None]] = [check, upload, download, download_newest, delete, measure]
    try:
        options = json.load(sys.stdin) | ({"config_kwargs": _S3_CLIENT} if url.startswith("s3:") else {})
        store, folder = fsspec.core.url_to_fs(url, use_listings_cache=False, **options)
        store.retries = 2
        next(job for job in jobs if job.__name__ == action)(store, folder.rstrip("/"), *arguments)
    except _Absent:
        return NOT_FOUND
    except Exception as error:
        print(str(error)[:500] or type(error).__name__)
        return 1
    return 0


if __name__ == "__main__":
    collect_rarely()
    sys.exit(_main(*sys.argv[1:]))
