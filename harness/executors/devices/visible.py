"""Which GPUs a command may use, and the variables that give a trial its own."""

import os
import shutil
from collections.abc import Mapping

from harness.errors import InputError
from harness.executors.devices.amd import amd_gpus
from harness.executors.devices.gpu import Gpu
from harness.executors.devices.nvidia import nvidia_gpus
from harness.protocol.worker_variables import ASK_FOR_THE_CPU

_CUDA, _HIP, _ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"


def machines_gpus(variables: Mapping[str, str]) -> list[Gpu]:
    """Return the GPUs among which CUDA_VISIBLE_DEVICES chooses. It may raise InputError."""
    return nvidia_gpus() or amd_gpus(variables)


def visible_gpus() -> list[str]:
    """Return the GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them. It may raise InputError."""
    if _named_in(_CUDA) == []:  # This asks for the CPU, which needs no working driver.
        return []
    chosen = _named_in(_CUDA)
    if not (gpus := nvidia_gpus()):
        gpus, chosen = amd_gpus(os.environ), _named_in(_HIP if _HIP in os.environ else _CUDA)
    if chosen and not gpus and (tool := shutil.which("nvidia-smi")):
        fault = f"{_CUDA} asks for GPU {chosen[0]}, and NVIDIA's driver offers none"
        raise InputError(f"{fault}. Run {tool} to see why. {ASK_FOR_THE_CPU}")
    return [gpu.name for gpu in gpus] if chosen is None or not gpus else chosen


def _named_in(variable: str) -> list[str] | None:
    if variable not in os.environ:
        return None
    return [name for name in map(str.strip, os.environ[variable].split(",")) if name not in ("", "-1")]


def seeing_only(gpus: list[str], variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables for a trial on those GPUs. Unless the user chose them, their numbers follow the PCI bus."""
    order = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if gpus and _CUDA not in variables else {}
    # ROCm heeds CUDA's variable only while neither of its own is set.
    names = (_CUDA, _HIP) if _HIP in variables or _ROCR in variables else (_CUDA,)
    return {**variables, **order, **dict.fromkeys(names, ",".join(gpus))}
