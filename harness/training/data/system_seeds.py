"""Tells which of NumPy's generators took their seed from the operating system."""

import functools
import importlib
import secrets
from collections import deque

import numpy as np

_DRAWN: deque[int] = deque(maxlen=4096)


@functools.cache
def note_system_seeds() -> None:
    """Remember from now on the seeds that NumPy takes from the system. A user's own seed may look just like one."""
    draw = secrets.randbits

    def draw_and_note(bits: int) -> int:
        _DRAWN.append(seed := draw(bits))
        return seed

    # This may run as `numpy.random` is being imported, before it is an attribute of `numpy`.
    vars(importlib.import_module("numpy.random.bit_generator"))["randbits"] = draw_and_note


def has_a_system_seed(generator: object) -> bool:
    seeds = generator.bit_generator.seed_seq if isinstance(generator, np.random.Generator) else None
    entropy = getattr(seeds, "entropy", None)
    return isinstance(entropy, int) and entropy in _DRAWN
