import shutil

import pytest

from harness.checkpoint.format.manifest import FORMAT_VERSION
from tests.checkpoint.test_format import ADDED_IN_2, EVERYTHING, exactly, read
from tests.support.lab import resume_from
from tests.support.layouts import assert_close, assert_same_bits, on
from tests.support.paths import SAMPLES


@pytest.mark.oldest_torch
def test_every_kind_of_value_in_each_format():
    for version in range(1, FORMAT_VERSION + 1):
        assert exactly(read(SAMPLES / f"values-{version}")) == exactly(EVERYTHING)
    assert exactly(read(SAMPLES / "values-2", "added", trust_pickle=True)) == exactly(ADDED_IN_2)


@pytest.mark.oldest_torch
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_checkpoint_of_two_ranks_continues(lab, version):
    shutil.copy(SAMPLES / "home-3/experiments/1/code/sample.py", lab.code)
    keys = on(2, "fsdp", {"global_batch_size": 4}, fsdp_blocks=None) | {"optimizations": {"aggregation_frequency": 2}}
    assert_close(
        lab.run("sample:Sample", start=resume_from(SAMPLES / f"ranks-{version}"), **keys),
        lab.run("sample:Sample", **keys),
    )


@pytest.mark.oldest_torch
def test_a_stored_checkpoint_of_an_xla_mesh_continues_on_plain_torch(lab):
    shutil.copy(SAMPLES / "home-3/experiments/1/code/sample.py", lab.code)
    keys = {"start": resume_from(SAMPLES / "mesh-1"), "optimizations": {"aggregation_frequency": 2}}
    assert_same_bits(lab.run("sample:Sample", 5, **keys).final, SAMPLES / "mesh-1")
    assert "rng/xla_rng_state" in lab.run("sample:Sample", 8, **keys).log


@pytest.mark.parametrize("kind", ["in_place", "remembering", "stateful"])
def test_stored_data_goes_on_with_the_same_records_and_augmentation(lab, kind):
    straight = lab.run("loaders:Loaded", 20, {"kind": kind}).journal("batch")
    start = resume_from(SAMPLES / "data-1" / kind)
    resumed = lab.run("loaders:Loaded", 20, {"kind": kind}, {"pause_at": [13, 17]}, start=start)
    assert resumed.journal("batch") == straight[7 if kind == "stateful" else 12 :]
    assert resumed.trial["exact"]


def test_a_stored_reducer_finishes_its_report(lab):
    resumed = lab.run(
        "stepping:WithState", 8, {"wrap": True}, start=resume_from(SAMPLES / "data-1/reducer", trust_pickle=True)
    )
    assert resumed.history("largest")[-1] == pytest.approx(lab.run("stepping:WithState", 8).history("largest")[-1])
