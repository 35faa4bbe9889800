"""What a failure saves, and how its cause is named."""

import re
import signal

import pytest

from harness.protocol.supervision.exits import ExitWatch
from harness.system import memory
from tests.support.lab import make_config
from tests.support.layouts import on, slow

TRIAL = "unattended:FailsInValidation"
EVERY_FOUR = {"min_validation_period": {"batches": 4}}


@pytest.mark.parametrize(("batch", "keys"), [(12, {}), (8, EVERY_FOUR), (12, EVERY_FOUR)])
@pytest.mark.parametrize("swaps", [False, True])
def test_an_exception_in_validation_saves_the_training_as_it_was_before(lab, reference, batch, keys, swaps):
    keys = keys | {"hparams": {"swaps": swaps}, "max_restarts": 5}
    failed = lab.run(TRIAL, data={"typo_at": batch}, expect="ERROR", **keys)
    assert (failed.trial["attempts"], failed.saved_at("failure"), len(failed.journal("batch"))) == (2, [batch], batch)
    lab.resume(failed, "data.typo_at=null").assert_equals(reference(TRIAL, **keys))


@pytest.mark.parametrize("change", ["swaps", "writes_one"])
def test_large_weights_that_the_validation_has_changed_are_saved_by_the_restart(lab, change):
    keys = {"hparams": {change: True, "width": 10_000}, "max_restarts": 1, **EVERY_FOUR}
    failed = lab.run(TRIAL, data={"typo_at": 4}, expect="ERROR", **keys)
    assert (failed.saved_at("failure"), len(failed.journal("batch"))) == ([4], 8)
    lab.resume(failed, "data.typo_at=null").assert_equals(lab.run(TRIAL, **keys))


@slow
@pytest.mark.parametrize(("backend", "ranks", "trained"), [("fsdp", [0, 1], 4), ("zero", [0, 1], 4), ("ddp", [1], 8)])
def test_on_several_ranks_too(lab, backend, ranks, trained):
    keys = {"max_restarts": 1, **on(2, backend), **EVERY_FOUR}
    failed = lab.run(TRIAL, data={"typo_at": 4, "ranks": ranks}, expect="ERROR", **keys)
    assert (failed.saved_at("failure"), len(failed.journal("batch"))) == ([4], trained)
    lab.resume(failed, "data.typo_at=null").assert_equals(lab.run(TRIAL, **keys))


@slow
def test_a_mistake_that_only_rank_0_sees_costs_no_training(lab):
    failed = lab.run(searcher={"metric": "los"}, expect="ERROR", **on(2))
    assert (failed.saved_at("failure"), "validation gives only" in failed.trial["message"]) == ([12], True)
    assert len(lab.resume(failed, "searcher.metric=loss").journal("batch")) == 12


@slow
def test_an_exception_in_the_midst_of_a_sharded_model_on_rank_0_costs_none_either(lab):
    failed = lab.run("unattended:FailsOnTheFullDataset", expect="ERROR", **on(2, "fsdp"))
    assert (failed.saved_at("failure"), "cannot be multiplied" in failed.trial["message"]) == ([12], True)


def test_a_scripts_refused_allocation_too(lab):
    message = lab.run("python -c 'bytearray(2**50)'", expect="ERROR").trial["message"]
    assert re.match(r"MemoryError\nThe command ran out of memory, having used [\d.]+ MB of the", message)


def test_a_refused_allocation_is_named_with_the_memory_in_use(lab):
    message = lab.run("unattended:Greedy", expect="ERROR").trial["message"]
    assert re.match(
        r"The trial ran out of memory on asking for 1.13e\+03 TB. It had used \d+ MB of the [\d.]+ GB", message
    )


@pytest.mark.parametrize(
    "entrypoint", ["noisy:Noisy", "python -c 'import os; a = b\"a\" * 2**27; os.kill(os.getpid(), 9)'"]
)
def test_a_killed_process_is_described_with_its_peak_of_memory(lab, entrypoint):
    message = lab.run(entrypoint, data={"kill_at": [2]}, expect="ERROR").trial["message"]
    told = r"killed by SIGKILL. Another process sent that, or it ran out of memory, having used (\d+) MB"
    assert int(re.search(told, message)[1]) > 130


def test_the_kernels_own_count_tells_that_it_has_killed_for_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_cgroups", lambda: [(tmp_path, memory._LAYOUTS[""])])
    for name, text in {"max": "4000000000", "current": "1", "stat": "inactive_file 0", "events": "oom_kill 2"}.items():
        (tmp_path / f"memory.{name}").write_text(text)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: type("Machine", (), {"total": 2**40, "available": 1}))
    watch = ExitWatch()
    assert "Another process sent that, or" in watch.describe("It", -signal.SIGKILL, 3_900_000_000)
    (tmp_path / "memory.events").write_text("oom 3\noom_kill 3")
    named = "It ran out of memory, and the kernel killed it. It had used 3.9 GB of the 4 GB that it could have."
    assert watch.describe("It", -signal.SIGKILL, 3_900_000_000).startswith(named)


@pytest.mark.parametrize(
    ("step", "is_told"), [("self.optimizer.step()", True), ("self.context.step_optimizer(self.optimizer)", False)]
)
def test_a_direct_step_that_defeats_accumulation_is_told(lab, step, is_told):
    module, _, name = make_config()["entrypoint"].partition(":")
    body = f"    def train_batch(self, batch, epoch_idx, batch_idx):\n        {step}\n        return {{}}"
    lab.write("direct.py", f"from {module} import {name}\nclass Direct({name}):\n{body}")
    log = lab.run("direct:Direct", 4, optimizations={"aggregation_frequency": 2}).log
    assert log.count("accumulates nothing") == is_told
