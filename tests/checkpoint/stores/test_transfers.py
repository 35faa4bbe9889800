"""The jobs on a store, with no trial around them."""

import json
import random
import uuid
from datetime import UTC, datetime, timedelta

import pytest

from harness.checkpoint.stores.copiers import DOWNLOAD_PART_BYTES, S3Copier
from harness.checkpoint.stores.remote import NotInStore, Runner, StoreUnreachable
from tests.checkpoint.stores.emulators import on_stores

pytestmark = pytest.mark.stores

MIDDLE = b"the middle of the large file"


class Impatient(Runner):
    stall_seconds = 4


def noise(size):
    return random.Random(size).randbytes(size)


def contents_of(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def stored_in(bucket):
    paths = bucket.files.find(bucket.url)
    return {path.partition(f"{bucket.prefix}/")[2]: bucket.files.cat_file(path) for path in paths}


@pytest.fixture
def folder(tmp_path):
    """Its files begin in this order, except that a download takes the manifest before the weights."""
    files = {
        "a/first": b"the first file",
        "b": b"the second file",
        "large": noise(3_000_000) + MIDDLE + noise(3_000_000),
        "weights": b"the weights",
        "manifest.json": b"the manifest",
    }
    for name, content in files.items():
        (path := tmp_path / "checkpoint" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return tmp_path / "checkpoint"


def run_through_a_stall(bucket, action, local, meanwhile):
    def on_first_failure(cause):
        assert cause == "the transfer stalled, and no bytes moved for 4 seconds"
        bucket.proxy.stall_at = None
        meanwhile()

    bucket.proxy.reset()
    bucket.proxy.stall_at = MIDDLE
    Impatient().run(action, bucket.remote(), str(local), on_first_failure=on_first_failure)
    assert bucket.proxy.times_carried(MIDDLE) == 2


@on_stores()
def test_a_retry_skips_the_files_that_are_through_unless_they_have_changed(bucket, folder, tmp_path):
    def replace_the_second_file():
        bucket.files.pipe_file(f"{bucket.url}/b", b"THE SECOND FILE")

    def during_the_upload():
        assert {"a/first", "b"} <= set(stored_in(bucket)) <= {"a/first", "b", "large", "weights"}
        replace_the_second_file()

    bucket.files.pipe_file(f"{bucket.url}/a/first", b"THE FIRST FILE")
    run_through_a_stall(bucket, "upload", folder, during_the_upload)
    assert stored_in(bucket) == contents_of(folder)
    assert [bucket.proxy.times_carried(text) for text in (b"the first file", b"the second file")] == [1, 2]

    (leftovers := tmp_path / "copy.partial").mkdir()  # of a process that was killed
    (leftovers / "weights").write_bytes(b"THE WEIGHTS")
    (leftovers / "stray").touch()
    run_through_a_stall(bucket, "download", tmp_path / "copy", replace_the_second_file)
    assert contents_of(tmp_path / "copy") == contents_of(folder) | {"b": b"THE SECOND FILE"}
    assert bucket.proxy.times_carried(b"the first file") == 1


def test_a_download_that_is_given_up_leaves_nothing(bucket, folder, tmp_path):
    Runner().run("upload", bucket.remote(), str(folder))
    bucket.proxy.stall_at = MIDDLE
    with pytest.raises(StoreUnreachable, match=f"Cannot reach {bucket.url}: the transfer stalled"):
        Impatient().run("download", bucket.remote(), str(tmp_path / "copy"))
    assert list(tmp_path.glob("copy*")) == []


def test_a_download_of_one_file_gets_past_a_stall(bucket, folder, tmp_path):
    bucket.files.put_file(str(folder / "large"), f"{bucket.url}/large")
    run_through_a_stall(bucket, "download", tmp_path / "copy", lambda: None)
    assert contents_of(tmp_path / "copy") == {"large": (folder / "large").read_bytes()}


def test_a_file_of_several_parts_gets_past_a_stall_and_leaves_no_unfinished_upload(bucket, folder, tmp_path):
    def unfinished_uploads():
        reply = bucket.files.call_s3("list_multipart_uploads", Bucket="bucket", Prefix=bucket.prefix)
        return [upload["Key"] for upload in reply.get("Uploads", ())]

    def during_the_upload():
        assert set(stored_in(bucket)) == {"a/first", "b", "weights"}
        assert unfinished_uploads() == [f"{bucket.prefix}/large"]

    (folder / "large").write_bytes(noise(DOWNLOAD_PART_BYTES + 1000) + MIDDLE + noise(1000))
    run_through_a_stall(bucket, "upload", folder, during_the_upload)
    assert unfinished_uploads() == []
    run_through_a_stall(bucket, "download", tmp_path / "copy", lambda: None)
    assert contents_of(tmp_path / "copy") == contents_of(folder)


def test_an_object_that_is_replaced_during_its_download_is_refused(bucket, tmp_path):
    path, size = f"bucket/{bucket.prefix}/large", DOWNLOAD_PART_BYTES + 1
    bucket.files.pipe_file(path, b"a" * size)
    details = bucket.files.info(path)
    bucket.files.pipe_file(path, b"b" * size)
    with pytest.raises(OSError, match="large changed during its download"):
        S3Copier(bucket.files).get(path, details, tmp_path / "large")


def test_an_outage_has_its_own_retry_seconds_once_another_file_is_through(bucket, folder):
    def on_first_failure(_):
        bucket.proxy.stall_at = b"the manifest"

    def on_progress():
        if bucket.proxy.times_carried(b"the manifest"):
            bucket.proxy.stall_at = None

    bucket.proxy.stall_at = MIDDLE
    hooks = {"on_first_failure": on_first_failure, "on_progress": on_progress}
    Impatient().run("upload", bucket.remote(), str(folder), retry_seconds=1, **hooks)
    assert (stored_in(bucket), bucket.proxy.times_carried(b"the manifest")) == (contents_of(folder), 2)


@on_stores()
def test_every_job_on_a_silent_server_ends_by_itself(bucket, folder, tmp_path):
    """Nobody watches these, as nobody watches the scheduler's deletions."""
    bucket.proxy.stall_at = b"HTTP/1.1"
    jobs = {"check": [], "upload": [folder], "download": [tmp_path / "copy"], "delete": [], "measure": []}
    started = {name: Impatient().start(name, bucket.remote(), *map(str, paths)) for name, paths in jobs.items()}
    try:
        endings = {name: (process.communicate(timeout=200)[0], process.wait()) for name, process in started.items()}
    finally:
        for process in started.values():
            process.kill()
    assert endings == dict.fromkeys(jobs, ("the transfer stalled, and no bytes moved for 4 seconds\n", 1))
    assert bucket.proxy.times_carried(b"HTTP/1.1") >= len(jobs)


@on_stores()
def test_a_slow_transfer_is_not_cut(bucket, tmp_path):
    """The file is sent in one request, which takes longer than a stall may."""
    bucket.proxy.bytes_per_second = 150_000
    (folder := tmp_path / "checkpoint").mkdir()
    (folder / "weights").write_bytes(noise(bucket.proxy.bytes_per_second * (Impatient.stall_seconds + 2)))
    Impatient().run("upload", bucket.remote(), str(folder))
    Impatient().run("download", bucket.remote(), str(tmp_path / "copy"))
    assert contents_of(tmp_path / "copy") == contents_of(folder)


@on_stores()
def test_a_job_leaves_alone_a_folder_whose_name_begins_alike(bucket, tmp_path):
    ours, theirs = str(uuid.uuid4()), str(uuid.uuid4())
    bucket.files.pipe_file(f"{bucket.url}/trial-1/{ours}/weights", b"ours")
    bucket.files.pipe_file(f"{bucket.url}/trial-10/{theirs}/weights", b"theirs")
    remote = bucket.remote() / "trial-1"
    assert json.loads(Runner().run("measure", remote)) == {ours: 4}
    Runner().run("delete", remote)
    assert stored_in(bucket) == {f"trial-10/{theirs}/weights": b"theirs"}
    with pytest.raises(NotInStore, match=f"{remote.url}/{ours} does not exist"):
        Runner().run("download", remote / ours, str(tmp_path / "copy"))


@on_stores("gcs", "azure")  # SeaweedFS would make the bucket.
def test_a_missing_bucket_is_named(bucket):
    elsewhere = bucket.remote().model_copy(update={"url": f"{bucket.scheme}://absent/runs"})
    with pytest.raises(StoreUnreachable, match="://absent/runs: there is no such bucket"):
        Runner().run("check", elsewhere)


def test_s3_gets_no_optional_checksum(bucket):
    Runner().run("check", bucket.remote())
    assert bucket.proxy.times_carried(b"PUT /bucket/") == 1
    assert bucket.proxy.times_carried(b"x-amz-sdk-checksum-algorithm") == 0


@on_stores("azure")
def test_azure_takes_a_sas_token_or_a_connection_string(bucket):
    from azure.storage.blob import generate_container_sas

    expiry = datetime.now(UTC) + timedelta(hours=1)
    token = generate_container_sas(bucket.account, "bucket", bucket.key, permission="rwdl", expiry=expiry)
    Runner().run("check", bucket.remote(credential=f"?{token}"))
    connection_string = bucket.connection_string(bucket.address, bucket.key)
    Runner().run("check", bucket.remote(connection_string=connection_string, account_url=None, credential=None))


@on_stores("azure")
def test_azure_without_a_credential_asks_for_the_default_ones(bucket, monkeypatch):
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "EnvironmentCredential")  # the only place for it to look
    account_url = f"https://127.0.0.1:{bucket.proxy.port}/{bucket.account}"
    with pytest.raises(StoreUnreachable, match="DefaultAzureCredential failed"):
        Runner().run("check", bucket.remote(account_url=account_url, credential=None))
