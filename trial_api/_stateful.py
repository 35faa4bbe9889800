"""One way to read and set the state of whatever `wrap_state` takes."""

import random
from typing import Any

import numpy as np
import torch

GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)


def has_state_dict(thing: Any) -> bool:
    if isinstance(thing, type):
        return False
    try:
        return callable(thing.state_dict) and callable(thing.load_state_dict)
    except (AttributeError, KeyError):  # attribute-style dicts raise KeyError
        return False


def is_stateful(thing: Any) -> bool:
    return isinstance(thing, GENERATORS) or has_state_dict(thing)


def get_state(thing: Any) -> Any:
    if has_state_dict(thing):
        return thing.state_dict()
    if isinstance(thing, np.random.Generator):
        return thing.bit_generator.state
    return thing.getstate() if isinstance(thing, random.Random) else thing.get_state()


def set_state(thing: Any, state: Any) -> None:
    if has_state_dict(thing):
        thing.load_state_dict(state)
    elif isinstance(thing, np.random.Generator):
        thing.bit_generator.state = state
    elif isinstance(thing, random.Random):
        thing.setstate(state)
    else:
        thing.set_state(state)
