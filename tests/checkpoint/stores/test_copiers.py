"""Files and parts in parallel, on a stand-in for s3fs that fails on demand."""

import io
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from fsspec.asyn import get_loop

from harness.checkpoint.format.file_names import MANIFEST_FILE
from harness.checkpoint.stores import copiers, transfer
from harness.checkpoint.stores.copiers import PARTS_AT_ONCE, S3Copier, in_parallel

CONTENT = bytes(range(250))


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(copiers, "UPLOAD_PART_BYTES", 4)
    monkeypatch.setattr(copiers, "DOWNLOAD_PART_BYTES", 4)
    (tmp_path / "weights").write_bytes(CONTENT)
    return tmp_path / "weights"


def copier_with(**methods):
    def call_s3(method, **parameters):
        return methods.get(method, lambda **_: {"UploadId": "an id"})(**parameters)

    return S3Copier(SimpleNamespace(call_s3=call_s3, loop=get_loop(), req_kw={}))


def reply_with(content):
    stream = io.BytesIO(content)

    async def read(size):
        return stream.read(size)

    return {"ETag": "a tag", "Body": SimpleNamespace(read=read, close=stream.close)}


def test_no_item_begins_after_a_failure():
    begun = []

    def work(number):
        begun.append(number)
        return 1 / number

    with pytest.raises(ZeroDivisionError):
        in_parallel(work, [2, 1, 0, -1], ThreadPoolExecutor(1))
    assert begun == [2, 1, 0]


def test_all_files_share_the_bound_on_parts(file):
    file.write_bytes(bytes(4 * PARTS_AT_ONCE))
    room, all_under_way = threading.Semaphore(PARTS_AT_ONCE), threading.Barrier(PARTS_AT_ONCE, timeout=60)

    def upload_part(**_):
        assert room.acquire(blocking=False)
        all_under_way.wait()
        room.release()
        return {"ETag": "a tag"}

    copier = copier_with(upload_part=upload_part)
    in_parallel(lambda name: copier.put(file, f"bucket/{name}"), "abcd", copier.file_threads)


def test_parts_grow_to_stay_within_the_number_that_s3_takes(file, monkeypatch):
    monkeypatch.setattr(copiers, "_MOST_PARTS", 11)
    parts = []
    copier_with(
        upload_part=lambda **request: {"ETag": request["Body"]},
        complete_multipart_upload=lambda **request: parts.extend(request["MultipartUpload"]["Parts"]),
    ).put(file, "bucket/weights")
    assert [part["PartNumber"] for part in parts] == list(range(1, 12))
    assert b"".join(part["ETag"] for part in parts) == CONTENT


def test_a_failed_upload_is_aborted_and_keeps_its_cause(file):
    aborted = []

    def upload_part(**_):
        raise OSError("the quota is used up")

    def abort(**request):
        aborted.append(request["UploadId"])
        raise OSError("this role may not abort")

    with pytest.raises(OSError, match="the quota is used up"):
        copier_with(upload_part=upload_part, abort_multipart_upload=abort).put(file, "bucket/weights")
    assert aborted == ["an id"]


def test_a_download_replaces_a_longer_file(file):
    def get_object(**request):
        first, last = map(int, request["Range"].removeprefix("bytes=").split("-"))
        return reply_with(b"a shorter file"[first : last + 1])

    copier_with(get_object=get_object).get("bucket/weights", {"size": 14, "ETag": "a tag"}, file)
    assert file.read_bytes() == b"a shorter file"


@pytest.mark.parametrize("content", [b"abc", b"abcdefgh"], ids=["cut short", "the range is ignored"])
def test_a_part_of_the_wrong_size_is_refused(file, content):
    copier = copier_with(get_object=lambda **_: reply_with(content))
    with pytest.raises(OSError, match=f"a part of weights arrived with {len(content)} bytes instead of 4"):
        copier.get("bucket/weights", {"size": 8, "ETag": "a tag"}, file)


def test_a_transfer_knows_the_manifest_without_importing_pydantic():
    assert transfer.MANIFEST_FILE == MANIFEST_FILE
    script = f"import sys, {transfer.__name__}; assert 'pydantic' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
