"""A stand-in for NVIDIA's library, behind the real binding. The JSON file in STAND_IN_GPUS describes its machine."""

import json
import os
import time
from pathlib import Path

import pynvml


def machine():
    return json.loads(Path(os.environ["STAND_IN_GPUS"]).read_text())


def device(handle):
    """A handle is the address 100 * (card + 1), plus the number of a MIG instance counted from 1."""
    card, instance = divmod(pynvml.cast(handle, pynvml.c_void_p).value, 100)
    found = machine()["cards"][card - 1]
    return found["mig"][instance - 1] if instance else found


def answer(pointer, value):
    pointer._obj.value = value
    return pynvml.NVML_SUCCESS


def give_handle(pointer, address):
    pynvml.cast(pointer, pynvml.POINTER(pynvml.c_void_p))[0] = address
    return pynvml.NVML_SUCCESS


def init(_):
    time.sleep(machine().get("seconds", 0))
    return machine().get("error", pynvml.NVML_SUCCESS)


def mig_mode(handle, current, _):
    return (
        answer(current, pynvml.NVML_DEVICE_MIG_ENABLE) if "mig" in device(handle) else pynvml.NVML_ERROR_NOT_SUPPORTED
    )


def mig_handle(handle, index, pointer):
    if index.value >= len(device(handle)["mig"]):
        return pynvml.NVML_ERROR_NOT_FOUND
    return give_handle(pointer, pynvml.cast(handle, pynvml.c_void_p).value + index.value + 1)


def uuid(handle, buffer, _):
    buffer.value = device(handle)["uuid"].encode()
    return pynvml.NVML_SUCCESS


def processes(handle, count, listing):
    if (pid := device(handle).get("pid")) is None:
        return answer(count, 0)
    answer(count, 1)
    if listing is None:
        return pynvml.NVML_ERROR_INSUFFICIENT_SIZE
    listing[0].pid = pid
    return pynvml.NVML_SUCCESS


def by_uuid(name, pointer):
    uuids = [card["uuid"] for card in machine()["cards"]]
    wanted = name.value.decode()
    return give_handle(pointer, 100 * (uuids.index(wanted) + 1)) if wanted in uuids else pynvml.NVML_ERROR_NOT_FOUND


def model(handle, buffer, _):
    buffer.value = device(handle).get("name", "Stand-in").encode()
    return pynvml.NVML_SUCCESS


def fill(field, key):
    def function(handle, pointer):
        setattr(pointer._obj, field, device(handle).get(key, 0))
        return pynvml.NVML_SUCCESS

    return function


class Library:
    def __getattr__(self, name):
        return {
            "nvmlInitWithFlags": init,
            "nvmlShutdown": lambda: pynvml.NVML_SUCCESS,
            "nvmlDeviceGetCount_v2": lambda count: answer(count, len(machine()["cards"])),
            "nvmlDeviceGetHandleByIndex_v2": lambda index, pointer: give_handle(pointer, 100 * (index.value + 1)),
            "nvmlDeviceGetMigMode": mig_mode,
            "nvmlDeviceGetMaxMigDeviceCount": lambda _, count: answer(count, 7),
            "nvmlDeviceGetMigDeviceHandleByIndex": mig_handle,
            "nvmlDeviceGetUUID": uuid,
            "nvmlDeviceGetHandleByUUID": by_uuid,
            "nvmlDeviceGetName": model,
            "nvmlDeviceGetUtilizationRates": fill("gpu", "busy"),
            "nvmlDeviceGetMemoryInfo": fill("used", "used"),
            "nvmlDeviceGetComputeRunningProcesses_v3": processes,
        }[name]
