"""Reads how busy and how full NVIDIA's GPUs are."""

import contextlib
from collections.abc import Sequence
from typing import Any


class GpuMeter:
    """The GPUs are named as in CUDA_VISIBLE_DEVICES. If NVML does not know one, nothing is read."""

    def __init__(self, gpus: Sequence[str]) -> None:
        self.models: list[str] = []
        self._handles: list[Any] = []
        self._is_open = False
        if not gpus:
            return
        import pynvml

        self._nvml = nvml = pynvml
        with contextlib.suppress(nvml.NVMLError):
            nvml.nvmlInit()
            self._is_open = True
            by_index, by_uuid = nvml.nvmlDeviceGetHandleByIndex, nvml.nvmlDeviceGetHandleByUUID
            self._handles = [by_index(int(gpu)) if gpu.isdecimal() else by_uuid(gpu) for gpu in gpus]
            self.models = [nvml.nvmlDeviceGetName(handle) for handle in self._handles]

    def read(self) -> tuple[float | None, int | None]:
        """Return their mean utilization in percent, and the bytes in use on the fullest. MIG tells neither."""
        if self._handles:
            with contextlib.suppress(self._nvml.NVMLError):
                busy = [self._nvml.nvmlDeviceGetUtilizationRates(handle).gpu for handle in self._handles]
                return sum(busy) / len(busy), max(self._nvml.nvmlDeviceGetMemoryInfo(h).used for h in self._handles)
        return None, None

    def close(self) -> None:
        if self._is_open:
            with contextlib.suppress(self._nvml.NVMLError):
                self._nvml.nvmlShutdown()
