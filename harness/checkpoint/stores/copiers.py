"""Copies files between the disk and an object store, in bounded memory."""

import contextlib
import math
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, TypeVar

from fsspec.asyn import sync

from harness.system.files import begin_flushing

UPLOAD_PART_BYTES = 16 << 20
DOWNLOAD_PART_BYTES = 32 << 20  # These stream to the disk, so a larger part saves requests and costs no memory.
PARTS_AT_ONCE = 8
_MOST_PARTS = 10_000  # S3 takes no more for one object.
_READ_BYTES = 1 << 20

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def in_parallel(work: Callable[[_Item], _Result], items: Iterable[_Item], threads: Executor) -> list[_Result]:
    """Return the results in order. After a failure no more items begin, and it is raised once the others have ended."""
    failures: list[Exception] = []
    results: dict[int, _Result] = {}

    def attempt(index: int, item: _Item) -> None:
        if not failures:
            try:
                results[index] = work(item)
            except Exception as error:
                failures.append(error)

    wait([threads.submit(attempt, index, item) for index, item in enumerate(items)])
    if failures:
        raise failures[0]
    return [results[index] for index in sorted(results)]


class Copier:
    """Copies one file at a time, and leaves it to the store's library how to split a large one."""

    _FILES_AT_ONCE = 1

    def __init__(self, store: Any) -> None:
        self._store = store
        self.file_threads = ThreadPoolExecutor(self._FILES_AT_ONCE)

    def put(self, file: Path, path: str) -> None:
        self._store.put_file(str(file), path)

    def get(self, path: str, details: dict[str, Any], file: Path) -> None:
        """Download the object that the store's `info` described with `details`."""
        self._store.get_file(path, str(file))


class S3Copier(Copier):
    """Keeps several files and parts on their way.

    s3fs itself holds ten parts of 50 MB in memory, and begins no other part until the slowest of those is through.
    """

    _FILES_AT_ONCE = 4

    def __init__(self, store: Any) -> None:
        super().__init__(store)
        self._part_threads = ThreadPoolExecutor(PARTS_AT_ONCE)  # All files share these, which bounds the memory.

    def put(self, file: Path, path: str) -> None:
        size = file.stat().st_size
        if size <= UPLOAD_PART_BYTES:
            super().put(file, path)
            return
        part_bytes = max(UPLOAD_PART_BYTES, math.ceil(size / _MOST_PARTS))
        upload = {"UploadId": self._call("create_multipart_upload", path)["UploadId"]}

        def put_part(start: int) -> dict[str, Any]:
            number = start // part_bytes + 1
            with file.open("rb") as source:
                source.seek(start)
                reply = self._call("upload_part", path, PartNumber=number, Body=source.read(part_bytes), **upload)
            return {"PartNumber": number, "ETag": reply["ETag"]}

        try:
            parts = in_parallel(put_part, range(0, size, part_bytes), self._part_threads)
            self._call("complete_multipart_upload", path, MultipartUpload={"Parts": parts}, **upload)
        except Exception:
            with contextlib.suppress(Exception):  # The first failure is the cause, and the next job aborts it too.
                self._call("abort_multipart_upload", path, **upload)
            raise

    def get(self, path: str, details: dict[str, Any], file: Path) -> None:
        size = details["size"]
        if size <= DOWNLOAD_PART_BYTES:
            super().get(path, details, file)
            return

        def get_part(start: int) -> None:
            length = min(DOWNLOAD_PART_BYTES, size - start)
            span = f"bytes={start}-{start + length - 1}"
            with file.open("r+b") as target:
                target.seek(start)
                reply = self._call("get_object", path, Range=span, **self._store.req_kw)
                received = sync(self._store.loop, _write_body, reply["Body"], target.write)
                if reply.get("ETag", "") != details["ETag"]:
                    raise OSError(f"{file.name} changed during its download")
                if received != length:
                    raise OSError(f"a part of {file.name} arrived with {received:,} bytes instead of {length:,}")
                begin_flushing(target.fileno(), start, length)

        file.write_bytes(b"")
        in_parallel(get_part, range(0, size, DOWNLOAD_PART_BYTES), self._part_threads)

    def _call(self, method: str, path: str, **parameters: Any) -> Any:
        bucket, _, key = path.partition("/")
        return self._store.call_s3(method, Bucket=bucket, Key=key, **parameters)


async def _write_body(body: Any, write: Callable[[bytes], int]) -> int:
    """Write a reply's body as it arrives, and return its size."""
    size = 0
    with contextlib.closing(body):
        while piece := await body.read(_READ_BYTES):
            size += write(piece)
    return size
