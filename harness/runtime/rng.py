"""The process-wide random generators: Python's, NumPy's, torch's and the device's."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


class GlobalRng:
    def __init__(self, device: torch.device | None = None) -> None:
        self._gpu = device if device is not None and device.type == "cuda" else None

    def seed(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)  # torch.manual_seed visits every device and is far slower
        if self._gpu is not None:
            torch.cuda.manual_seed(seed)

    def state_dict(self) -> dict[str, Any]:
        # Determined's keys, since checkpoint hooks see them.
        state = {
            "random_rng_state": random.getstate(),
            "np_rng_state": np.random.get_state(),
            "cpu_rng_state": torch.get_rng_state(),
        }
        if self._gpu is not None:
            state["gpu_rng_state"] = torch.cuda.get_rng_state(self._gpu)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["random_rng_state"])
        np.random.set_state(state["np_rng_state"])
        torch.set_rng_state(state["cpu_rng_state"])
        if self._gpu is not None and "gpu_rng_state" in state:
            torch.cuda.set_rng_state(state["gpu_rng_state"], self._gpu)

    @contextlib.contextmanager
    def preserved(self, seed: int | None = None) -> Iterator[None]:
        """Whatever the block draws, from `seed` if one is given, leaves no trace."""
        state = self.state_dict()
        try:
            if seed is not None:
                self.seed(seed)
            yield
        finally:
            self.load_state_dict(state)


class PrivateRng:
    """A stream of its own that stands in for the global generators, and goes on where it left off."""

    def __init__(self, seed: int) -> None:
        self._global = GlobalRng()
        with self._global.preserved(seed):
            self._state = self._global.state_dict()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with self._global.preserved():
            self._global.load_state_dict(self._state)
            yield
            self._state = self._global.state_dict()
