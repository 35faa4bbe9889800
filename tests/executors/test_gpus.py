"""Finding and sharing accelerators, with stand-ins for their drivers. `tests/training/device` uses a real GPU."""

import json
import os
import shutil
import threading
import uuid

import pynvml
import pytest
import torch

from harness.config.loading import config_from
from harness.errors import InputError
from harness.executors.devices import amd, nvidia, pci
from harness.executors.devices.claims import GpuClaims
from harness.executors.devices.visible import seeing_only
from harness.executors.local.executor import LocalExecutor
from harness.executors.local.slots import core_count, slots_for
from tests.scheduler.test_dead_ends import WAITS
from tests.scheduler.test_searches import choices, searcher
from tests.support import nvml
from tests.support.command import Command
from tests.support.lab import make_config, wait_for

TELLS = "echo sees $CUDA_VISIBLE_DEVICES $OMP_NUM_THREADS"


class Driver:
    def __init__(self, file):
        self.file = file
        self.uuids = [f"GPU-{uuid.uuid4()}" for _ in range(2)]
        self.hold()

    def describe(self, cards=(), **more):
        self.file.with_suffix(".new").write_text(json.dumps({"cards": cards, **more}))
        self.file.with_suffix(".new").rename(self.file)

    def hold(self, *indices):
        self.describe([{"uuid": each, "pid": 4242 if i in indices else None} for i, each in enumerate(self.uuids)])


@pytest.fixture
def driver(lab, monkeypatch):
    monkeypatch.setenv("STAND_IN_GPUS", str(file := lab.folder / "gpus.json"))
    monkeypatch.setattr(pynvml, "nvmlLib", nvml.Library())
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    for name in ("CUDA_VISIBLE_DEVICES", "HARNESS_SLOTS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name)
    return Driver(file)


def test_a_broken_driver_is_an_error_unless_the_cpu_is_asked_for(driver, monkeypatch):
    assert slots_for(1) == ["gpu/0/0", "gpu/0/1"]
    monkeypatch.setattr(nvidia, "_SECONDS_TO_ANSWER", 0.01)
    driver.describe(seconds=0.3, error=pynvml.NVML_ERROR_TIMEOUT)
    with pytest.raises(InputError, match="does not answer"):
        slots_for(1)
    wait_for(lambda: all(each.name != "nvml" for each in threading.enumerate()))  # It must not outlive its stand-in.
    monkeypatch.setattr(nvidia, "_SECONDS_TO_ANSWER", 30)
    driver.describe(error=pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
    with pytest.raises(InputError, match=r"driver fails: .* version mismatch\. .* CUDA_VISIBLE_DEVICES= in front"):
        slots_for(1)
    assert slots_for(0)[0] == "cpu/0"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert slots_for(1)[0] == "cpu/0"


def test_a_gpu_that_is_asked_for_where_the_drivers_tools_are_has_to_be_there(driver, monkeypatch, tmp_path):
    driver.describe([])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert slots_for(1)[0] == "cpu/0"  # as on a laptop whose shell sets the variable
    (tmp_path / "nvidia-smi").touch(0o755)
    with pytest.raises(InputError, match="asks for GPU 0, and NVIDIA's driver offers none"):
        slots_for(1)


def test_each_mig_instance_is_a_slot_for_one_rank(lab, driver):
    busy, free = (f"MIG-{uuid.uuid4()}" for _ in range(2))
    divided = {"uuid": driver.uuids[0], "mig": [{"uuid": busy, "pid": 4242}, {"uuid": free}]}
    driver.describe([divided, {"uuid": driver.uuids[1]}])
    assert slots_for(1) == [f"gpu/0/{name}" for name in (busy, free, driver.uuids[1])]
    assert f"sees {free}" in lab.run(TELLS).log
    with pytest.raises(InputError, match="NCCL cannot join MIG instances"):
        slots_for(2)
    driver.describe([divided | {"mig": []}])
    with pytest.raises(InputError, match="MIG turned on, and no instance"):
        slots_for(1)


def write_files(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


def test_nvidias_library_without_a_driver_is_an_error_only_beside_a_card(lab, driver, monkeypatch):
    monkeypatch.setattr(pci, "DEVICES", lab.folder / "pci")
    driver.describe(error=pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    assert slots_for(1)[0] == "cpu/0"
    write_files(lab.folder / "pci/0", {"vendor": "0x10de", "class": "0x030200"})
    with pytest.raises(InputError, match="Driver Not Loaded"):
        slots_for(1)


def test_amds_gpus_are_slots_where_rocm_is_installed(lab, driver, monkeypatch):
    driver.describe()
    first_id, files = uuid.uuid4().int >> 68, {"kfd/proc/77/vram_510": 0, "kfd/proc/78/vram_510": 4096}
    for node in (0, 1, 2, 3, 10):  # a processor, and GPUs of which the user may not open the third
        properties = f"simd_count {node and 416}\ndrm_render_minor {128 + node}\nunique_id {first_id + node}"
        files |= {f"kfd/topology/nodes/{node}/properties": properties, f"kfd/topology/nodes/{node}/gpu_id": 500 + node}
    write_files(
        lab.folder, files | {f"dri/renderD{minor}": "" for minor in (128, 129, 130, 138)} | {"bin/rocminfo": ""}
    )
    monkeypatch.setattr(amd, "KFD", lab.folder / "kfd")
    monkeypatch.setattr(amd, "RENDER_DEVICES", lab.folder / "dri")
    assert slots_for(1)[0] == "cpu/0"
    (lab.folder / "bin/rocminfo").chmod(0o755)
    monkeypatch.setenv("PATH", f"{lab.folder / 'bin'}:{os.environ['PATH']}")
    assert slots_for(1) == ["gpu/0/0", "gpu/0/1", "gpu/0/2"]

    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", f"2,GPU-{first_id + 1:016x}")
    claims = GpuClaims()
    launch = LocalExecutor.launch_for(config_from(make_config()), lab.store.home, False)
    assert (launch.slots, claims.claim(launch)) == (["gpu/0/0", "gpu/0/1"], {"0": "process 78"})
    claims.keep_only([])
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1")
    assert slots_for(1) == ["gpu/0/1"]
    assert seeing_only(["0"], os.environ)["HIP_VISIBLE_DEVICES"] == "0"


def test_one_trial_takes_all_of_a_hosts_tpu_chips(lab, monkeypatch):
    def slots(ranks, backend="xla"):
        config = config_from(make_config(runtime={"backend": backend}, resources={"slots_per_trial": ranks}))
        return LocalExecutor.launch_for(config, lab.store.home, False).slots

    for index, kind in enumerate(["0x005e"] * 4 + ["0x0042"]):  # The last is Google's network card.
        write_files(lab.folder / f"pci/{index}", {"vendor": "0x1ae0", "device": kind})
    monkeypatch.setattr(pci, "DEVICES", lab.folder / "pci")
    assert slots(2)[0] == "cpu/0"
    monkeypatch.delenv("PJRT_DEVICE")
    assert (slots(1), len(slots(4)), slots(1, "ddp")[0]) == (["tpu/0"], 4, "cpu/0")
    with pytest.raises(InputError, match=r"is 2, and a trial takes all of this host's 4 TPU chips\. Set it to 1 or 4"):
        slots(2)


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
def test_two_homes_never_get_the_same_gpu(driver, tmp_path, monkeypatch):
    write_files(tmp_path, {"site/sitecustomize.py": "import nvml, pynvml; pynvml.nvmlLib = nvml.Library()"})
    shutil.copy(nvml.__file__, tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=":")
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
