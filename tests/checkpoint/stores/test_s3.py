import contextlib
import zipfile
from pathlib import Path

import pytest

from harness import load_trial
from harness.service import control, deleting
from harness.service.downloads import copy_out
from harness.service.queries.outcome import shortfall_of
from tests.checkpoint.stores.server import ACCESS_KEY, SECRET_KEY, S3Server
from tests.support.foreign_samples import assert_restored, hparams_for, sample
from tests.support.lab import Result, resume_from, saved_state
from tests.support.layouts import on

pytestmark = [pytest.mark.slow, pytest.mark.s3]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"AWS_EC2_METADATA_DISABLED": "true", "NO_PROXY": "127.0.0.1"}.items():
            patch.setenv(name, value)
        with contextlib.closing(S3Server(tmp_path_factory.mktemp("s3"))) as server:
            patch.setenv("AWS_ENDPOINT_URL", server.address)
            patch.setenv("AWS_ACCESS_KEY_ID", "nobody")
            patch.setenv("AWS_SECRET_ACCESS_KEY", "nothing")
            yield server


@pytest.fixture(autouse=True)
def s3(server):
    server.start()
    server.new_prefix()
    return server


def url_of(result):
    return result.trial["latest_checkpoint"]["path"]


def fetched(lab, result):
    uuid = result.trial["latest_checkpoint"]["uuid"]
    return copy_out(lab.store, uuid, lab.folder / uuid)


def listed(result):
    return {checkpoint["uuid"] for checkpoint in result.checkpoints if checkpoint["state"] == "COMPLETED"}


def log_of(lab):
    return Result(lab, 1).log


def test_ranks_pause_and_resume_through_the_store_and_retention_reaches_it(lab, s3):
    keys = on(2, "fsdp", {"width": 2400}) | {"min_checkpoint_period": {"batches": 2}}
    remote = lab.run("ranks:Everything", 6, data={"pause_at": [1]}, checkpoint_storage=s3.settings(), **keys)
    assert saved_state(fetched(lab, remote)) == saved_state(lab.run("ranks:Everything", 6, **keys).final)
    assert (remote.trial["attempts"], len(listed(remote)), s3.checkpoints()) == (2, 1, listed(remote))
    assert not list(lab.store.home.experiment(1).rglob("*.safetensors"))
    deleting.delete_experiment(lab.store, 1)
    assert s3.checkpoints() == set()


def test_a_trial_trains_through_an_outage_and_waits_out_another(lab, s3):
    keys = {"batches": 400, "min_checkpoint_period": {"batches": 20}, "scheduling_unit": 100}
    lab.submit(data={"hold_at": 1}, checkpoint_storage=s3.settings(retry_seconds=0), **keys)
    lab.until(lambda: lab.store.checkpoints(1))
    s3.stop()
    lab.until(lambda: "This checkpoint is dropped, and training goes on" in log_of(lab))
    s3.start()
    assert listed(Result(lab, 1)) <= s3.checkpoints()
    control.pause(lab.store, 1)
    paused = lab.finish(1, expect="PAUSED")
    assert paused.trial["batches"] >= 40

    changes = "checkpoint_storage.retry_seconds=600", "min_checkpoint_period.batches=200"
    control.continue_(lab.store, 1, changes)
    s3.stop()
    lab.until(lambda: "Cannot download" in log_of(lab))
    s3.start()
    lab.release(paused.id)
    result = lab.finish(1)
    assert (result.trial["restarts"], "Falling back" in result.log) == (0, False)
    assert saved_state(fetched(lab, result), "models") == saved_state(lab.run(**keys).final, "models")
    assert s3.checkpoints() == listed(result)


def test_a_last_save_that_cannot_arrive_fails_the_trial_and_costs_no_earlier_one(lab, s3):
    storage = s3.settings(retry_seconds=0, save_trial_latest=0)
    first = lab.run(batches=4, checkpoint_storage=storage)
    control.continue_(lab.store, 1, ["searcher.max_length.batches=300", "data.hold_at=5"])
    lab.until_held()
    s3.stop()
    lab.release(first.id)
    failed = lab.finish(1, expect="ERROR")
    assert "To wait longer, raise checkpoint_storage.retry_seconds" in failed.trial["message"]
    s3.start()
    assert listed(failed) == listed(first) == s3.checkpoints()

    (uuid,) = lab.store.execute("SELECT uuid FROM uploads").fetchone()
    s3.files.pipe_file(f"{url_of(first).rpartition('/')[0]}/{uuid}/code.zip", b"as far as the upload got")
    result = lab.resume(failed)
    assert (result.trial["batches"], s3.checkpoints()) == (300, listed(result))


@pytest.mark.parametrize("damage", ["flip", "remove"])
def test_a_damaged_upload_is_passed_over(lab, s3, damage):
    keys = {"checkpoint_storage": s3.settings(save_trial_latest=2), "min_checkpoint_period": {"batches": 4}}
    first = lab.run(batches=8, **keys)
    for file in s3.files.find(url_of(first)):
        if damage == "remove":
            s3.files.rm_file(file)
        elif file.endswith(".safetensors"):
            s3.files.pipe_file(file, s3.files.cat_file(file)[:-1] + b"?")
    log = lab.resume(first, "searcher.max_length.batches=12").log
    assert ("Falling back to an earlier checkpoint" in log, "Resuming at batch 4" in log) == (True, True)


def test_starting_from_urls(lab, s3):
    keys = {"checkpoint_storage": s3.settings(save_trial_latest=3), "min_checkpoint_period": {"batches": 2}}
    url = url_of(lab.run(batches=6, **keys))
    straight = lab.run()
    for given in (url, url.rpartition("/")[0]):
        assert lab.run(start=resume_from(given)).learned() == straight.learned()
    assert "a warm start" in lab.run(batches=1, searcher={"source_trial_id": 1}).log

    for file in filter(Path.is_file, sample("det-0.38.1-callback").iterdir()):
        s3.files.put_file(str(file), f"bucket/theirs/{file.name}")
    keys = {"start": resume_from("s3://bucket/theirs"), "checkpoint_storage": s3.settings()}
    foreign = lab.run("samples:Sample", 18, hparams_for("det-0.38.1-callback"), **keys)
    assert_restored("det-0.38.1-callback", foreign.journal("start")[0], foreign.journal("batch"))


def test_credentials_reach_no_output_log_or_checkpoint(harness, s3):
    config = harness.config(batches=2, checkpoint_storage=s3.settings())
    in_variables = f"environment.environment_variables=[AWS_SECRET_ACCESS_KEY={SECRET_KEY}]"
    outputs = [
        harness("run", config, "--config", in_variables),
        harness("validate", config, "--json"),
        harness("validate", config, "--config", f"checkpoint_storage.secret_key=[{SECRET_KEY}]", expect=2),
        harness("experiment", "describe", 1, "--json"),
        harness("experiment", "download", 1, "-o", "copy"),
        harness("run", config, "--config", "checkpoint_storage.secret_key=wrong", expect=2),
        harness("run", config, "--resume-from", "s3://bucket/nowhere", expect=2),
    ]
    assert "Check its name, its address and the credentials" in outputs[5]
    assert "s3://bucket/nowhere does not exist" in outputs[6]
    (copy,) = (harness.folder / "copy").iterdir()
    assert load_trial(copy, trust_code=True).model.training is False
    with zipfile.ZipFile(copy / "code.zip") as archive:
        outputs += [archive.read(name).decode() for name in archive.namelist()]
    outputs += [file.read_text() for file in (copy / "manifest.json", *harness.home.rglob("log.txt"))]
    assert [text for text in outputs if ACCESS_KEY in text or SECRET_KEY in text or "Traceback" in text] == []


def test_a_checkpoint_that_is_gone_from_the_store_is_no_result(lab, s3):
    result = lab.run(batches=4, checkpoint_storage=s3.settings())
    experiment = lab.store.experiment(result.id)
    assert shortfall_of(lab.store, experiment.id) is None
    s3.files.rm(f"{url_of(result)}/rank-0.safetensors")
    assert f"Its checkpoint is lost: {url_of(result)} has " in shortfall_of(lab.store, experiment.id)
    lost = Result(lab, result.id)
    assert (lost.trial["latest_checkpoint"], [each["state"] for each in lost.checkpoints]) == (None, ["DAMAGED"])
