"""Finding and sharing GPUs, with a stand-in for nvidia-smi. `tests/training/state/test_gpu.py` uses a real one."""

import os
import uuid

import pytest
import torch

from harness.errors import InputError
from harness.executors.local.slots import core_count, slots_for
from tests.scheduler.test_dead_ends import WAITS
from tests.scheduler.test_searches import choices, searcher
from tests.support.command import Command
from tests.support.lab import wait_for

BROKEN = "echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18"
TELLS = "echo sees $CUDA_VISIBLE_DEVICES $OMP_NUM_THREADS"


class Driver:
    def __init__(self, folder):
        self.folder = folder
        self.uuids = [f"GPU-{uuid.uuid4()}" for _ in range(2)]
        listing = "".join(f"echo 'GPU {index}: Stand-in (UUID: {each})';" for index, each in enumerate(self.uuids))
        self.hold()
        self.answer(f'if test "$1" = -L; then {listing} else cat {folder}/processes; fi')

    def answer(self, script):
        (self.folder / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (self.folder / "nvidia-smi").chmod(0o755)

    def hold(self, *indices):
        (self.folder / "processes").write_text("".join(f"{self.uuids[index]}, 4242\n" for index in indices))


@pytest.fixture
def driver(lab, monkeypatch):
    (folder := lab.folder / "driver").mkdir()
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    for name in ("CUDA_VISIBLE_DEVICES", "HARNESS_SLOTS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name)
    return Driver(folder)


def test_a_broken_driver_is_an_error_unless_the_cpu_is_asked_for(driver, monkeypatch):
    assert slots_for(1) == ["gpu/0/0", "gpu/0/1"]
    driver.answer(BROKEN)
    with pytest.raises(InputError, match=r"code 18: .* version mismatch\. .* CUDA_VISIBLE_DEVICES= in front"):
        slots_for(1)
    assert slots_for(0)[0] == "cpu/0"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert slots_for(1)[0] == "cpu/0"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine where torch finds no GPU")
@pytest.mark.parametrize("entrypoint", ["noisy:Noisy", "python noisy.py"])
def test_a_torch_that_cannot_use_the_gpu_trains_nothing(lab, driver, entrypoint):
    failed = lab.run(entrypoint, max_restarts=5, expect="ERROR")
    assert f"torch {torch.__version__} cannot use it" in failed.trial["message"]
    assert (failed.trial["attempts"], failed.journal()) == (1, [])


def test_each_trial_sees_its_own_gpu_and_its_share_of_the_cores(lab, driver):
    lab.submit(f"{TELLS}; {WAITS}", hparams=choices(1, 2), **searcher("grid"))
    lab.until(lambda: sum("sees" in result.log for result in lab.results(1)) == 2)
    threads = max(core_count() // 2, 1)
    expected = [f"harness: Running on GPU {gpu}.\nsees {gpu} {threads}" for gpu in (0, 1)]
    assert [result.log for result in lab.results(1)] == expected


def test_a_gpu_with_anothers_process_on_it_is_busy(lab, driver):
    driver.hold(0)
    assert "sees 1" in lab.run(TELLS).log
    number = lab.submit(TELLS, resources={"slots_per_trial": 2})
    assert "GPU 0 is busy with process 4242" in lab.until(lambda: lab.store.experiment(number).waiting_for)
    sharing = lab.submit(TELLS, runtime={"share_gpus": True}, resources={"priority": 1})
    lab.until(lambda: lab.store.experiment(sharing).state == "COMPLETED")
    driver.hold()
    assert "sees 0,1" in lab.finish(number).log


@pytest.mark.slow
def test_two_homes_never_get_the_same_gpu(driver, tmp_path):
    homes = [Command(tmp_path / name) for name in "abc"]
    try:
        for harness, visible in zip(homes, ("0,1", "0,1", driver.uuids[0][:12]), strict=True):
            harness.environment["CUDA_VISIBLE_DEVICES"] = visible
            harness("experiment", "create", harness.config(["sh", "-c", f"{TELLS}; {WAITS}"]))
            if harness is not homes[2]:
                harness.wait_until_held()
        assert [f"sees {gpu}" in harness("trial", "logs", 1) for gpu, harness in enumerate(homes[:2])] == [True, True]
        wait_for(lambda: "is busy with another home's trial" in homes[2]("queue"))
        homes[0].release()
        homes[2].wait_until_held()
    finally:
        for harness in homes:
            harness.kill_everything()
