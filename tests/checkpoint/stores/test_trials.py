"""Experiments whose checkpoints are on a store. What no store's library has a part in is tested on S3 alone."""

import zipfile
from pathlib import Path

import pytest

from harness import load_trial
from harness.service import control, deleting
from harness.service.downloads import copy_out
from harness.service.queries.outcome import shortfall_of
from tests.checkpoint.stores.emulators import on_stores
from tests.support.foreign_samples import assert_restored, hparams_for, sample
from tests.support.lab import Result, resume_from, saved_state
from tests.support.layouts import on

pytestmark = pytest.mark.stores


def url_of(result):
    return result.trial["latest_checkpoint"]["path"]


def fetched(lab, result):
    uuid = result.trial["latest_checkpoint"]["uuid"]
    return copy_out(lab.store, uuid, lab.folder / uuid)


def listed(result):
    return {checkpoint["uuid"] for checkpoint in result.checkpoints if checkpoint["state"] == "COMPLETED"}


def log_of(lab):
    return Result(lab, 1).log


@on_stores()
def test_ranks_pause_and_resume_through_the_store_and_retention_reaches_it(bucket, lab):
    keys = on(2, "fsdp", {"width": 2400}) | {"min_checkpoint_period": {"batches": 2}}
    remote = lab.run("ranks:Everything", 6, data={"pause_at": [1]}, checkpoint_storage=bucket.settings(), **keys)
    assert saved_state(fetched(lab, remote)) == saved_state(lab.run("ranks:Everything", 6, **keys).final)
    assert (remote.trial["attempts"], len(listed(remote)), bucket.checkpoints()) == (2, 1, listed(remote))
    assert not list(lab.store.home.experiment(1).rglob("*.safetensors"))
    deleting.delete_experiment(lab.store, 1)
    assert bucket.checkpoints() == set()


def test_a_scripts_trainer_resumes_through_the_store(bucket, scripts):
    keys = {"checkpoint_storage": bucket.settings()}
    calm, rough = scripts.check_exact("script_transformers", "twice", pauses=[2, 11], **keys)
    assert bucket.checkpoints() == listed(calm) | listed(rough)
    assert (fetched(scripts.lab, rough) / "model.safetensors").exists()


def test_a_trial_trains_through_an_outage_and_waits_out_another(bucket, lab):
    keys = {"batches": 400, "min_checkpoint_period": {"batches": 20}, "scheduling_unit": 100}
    lab.submit(data={"hold_at": 1}, checkpoint_storage=bucket.settings(retry_seconds=0), **keys)
    lab.until(lambda: lab.store.checkpoints(1))
    bucket.proxy.stop()
    lab.until(lambda: "This checkpoint is dropped, and training goes on" in log_of(lab))
    bucket.proxy.start()
    assert listed(Result(lab, 1)) <= bucket.checkpoints()
    control.pause(lab.store, 1)
    paused = lab.finish(1, expect="PAUSED")
    assert paused.trial["batches"] >= 40

    changes = "checkpoint_storage.retry_seconds=600", "min_checkpoint_period.batches=200"
    control.continue_(lab.store, 1, changes)
    bucket.proxy.stop()
    lab.until(lambda: "Cannot download" in log_of(lab))
    bucket.proxy.start()
    lab.release(paused.id)
    result = lab.finish(1)
    assert (result.trial["restarts"], "Falling back" in result.log) == (0, False)
    assert saved_state(fetched(lab, result), "models") == saved_state(lab.run(**keys).final, "models")
    assert bucket.checkpoints() == listed(result)


def test_a_last_save_that_cannot_arrive_fails_the_trial_and_costs_no_earlier_one(bucket, lab):
    storage = bucket.settings(retry_seconds=0, save_trial_latest=0)
    first = lab.run(batches=4, checkpoint_storage=storage)
    control.continue_(lab.store, 1, ["searcher.max_length.batches=300", "data.hold_at=5"])
    lab.until_held()
    bucket.proxy.stop()
    lab.release(first.id)
    failed = lab.finish(1, expect="ERROR")
    assert "To wait longer, raise checkpoint_storage.retry_seconds" in failed.trial["message"]
    bucket.proxy.start()
    assert listed(failed) == listed(first) == bucket.checkpoints()

    (uuid,) = lab.store.execute("SELECT uuid FROM uploads").fetchone()
    bucket.files.pipe_file(f"{url_of(first).rpartition('/')[0]}/{uuid}/code.zip", b"as far as the upload got")
    result = lab.resume(failed)
    assert (result.trial["batches"], bucket.checkpoints()) == (300, listed(result))


def test_a_silent_server_is_given_up_after_retry_seconds(bucket, lab):
    experiment_id = lab.submit(batches=4, checkpoint_storage=bucket.settings(retry_seconds=5))
    bucket.proxy.stall_at = b"PUT /"
    failed = lab.finish(experiment_id, expect="ERROR")
    assert "the transfer stalled, and no bytes moved for 15 seconds. To wait longer" in failed.trial["message"]
    assert bucket.proxy.times_carried(b"/code.zip HTTP/") == 2  # Each try begins this file once.


@pytest.mark.parametrize("damage", ["flip", "remove"])
def test_a_damaged_upload_is_passed_over(bucket, lab, damage):
    keys = {"checkpoint_storage": bucket.settings(save_trial_latest=2), "min_checkpoint_period": {"batches": 4}}
    first = lab.run(batches=8, **keys)
    for file in bucket.files.find(url_of(first)):
        if damage == "remove":
            bucket.files.rm_file(file)
        elif file.endswith(".safetensors"):
            bucket.files.pipe_file(file, bucket.files.cat_file(file)[:-1] + b"?")
    log = lab.resume(first, "searcher.max_length.batches=12").log
    assert ("Falling back to an earlier checkpoint" in log, "Resuming at batch 4" in log) == (True, True)


@on_stores()
def test_starting_from_urls(bucket, lab):
    keys = {"checkpoint_storage": bucket.settings(save_trial_latest=3), "min_checkpoint_period": {"batches": 2}}
    url = url_of(lab.run(batches=6, **keys))
    straight = lab.run()
    for given in (url, url.rpartition("/")[0]):
        assert lab.run(start=resume_from(given)).learned() == straight.learned()
    assert "a warm start" in lab.run(batches=1, searcher={"source_trial_id": 1}).log

    for file in filter(Path.is_file, sample("det-0.38.1-callback").iterdir()):
        bucket.files.put_file(str(file), f"{bucket.url}/theirs/{file.name}")
    keys = {"start": resume_from(f"{bucket.url}/theirs"), "checkpoint_storage": bucket.settings()}
    foreign = lab.run("samples:Sample", 18, hparams_for("det-0.38.1-callback"), **keys)
    assert_restored("det-0.38.1-callback", foreign.journal("start")[0], foreign.journal("batch"))


@on_stores("s3", "azure")
def test_credentials_reach_no_output_log_or_checkpoint(bucket, harness):
    config = harness.config(batches=2, checkpoint_storage=bucket.settings())
    key = "secret_key" if bucket.scheme == "s3" else "credential"
    in_variables = f"environment.environment_variables=[STORE_KEY={bucket.settings()[key]}]"
    outputs = [
        harness("run", config, "--config", in_variables),
        harness("validate", config, "--json"),
        harness("validate", config, "--config", f"checkpoint_storage.{key}=[{bucket.settings()[key]}]", expect=2),
        harness("experiment", "describe", 1, "--json"),
        harness("experiment", "download", 1, "-o", "copy"),
        harness("run", config, "--config", f"checkpoint_storage.{key}=V3Jvbmch", expect=2),
        harness("run", config, "--resume-from", f"{bucket.url}/nowhere", expect=2),
    ]
    assert "Check its name, its address and the credentials" in outputs[5]
    assert f"{bucket.url}/nowhere does not exist" in outputs[6]
    (copy,) = (harness.folder / "copy").iterdir()
    assert load_trial(copy, trust_code=True).model.training is False
    with zipfile.ZipFile(copy / "code.zip") as archive:
        outputs += [archive.read(name).decode() for name in archive.namelist()]
    outputs += [file.read_text() for file in (copy / "manifest.json", *harness.home.rglob("log.txt"))]
    assert [text for text in outputs if any(word in text for word in (*bucket.secrets, "Traceback"))] == []


def test_a_checkpoint_that_is_gone_from_the_store_is_no_result(bucket, lab):
    result = lab.run(batches=4, checkpoint_storage=bucket.settings())
    experiment = lab.store.experiment(result.id)
    assert shortfall_of(lab.store, experiment.id) is None
    bucket.files.rm(f"{url_of(result)}/rank-0.safetensors")
    assert f"Its checkpoint is lost: {url_of(result)} has " in shortfall_of(lab.store, experiment.id)
    lost = Result(lab, result.id)
    assert (lost.trial["latest_checkpoint"], [each["state"] for each in lost.checkpoints]) == (None, ["DAMAGED"])
