"""A quick digest of an object's contents that is the same in every process."""

import inspect
import itertools
import re
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from harness.checkpoint.format import shards
from harness.checkpoint.format.tensor_file import raw_bytes, sample_of
from harness.ranks import Ranks
from trial_api._runtime import GENERATORS, get_state

# Long sequences are sampled, and the walk is cut short, so that a dataset's size does not matter.
_SAMPLE = 1024
_MAX_OBJECTS = 20_000
_MAX_FIELDS = 64
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def fingerprint(value: Any, ignoring: Iterable[object] = ()) -> str:
    digest = xxhash.xxh3_64()
    seen = {id(thing): thing for thing in ignoring}  # holding them keeps their ids from being reused
    queue = deque([value])
    for _ in range(_MAX_OBJECTS):
        if not queue:
            break
        thing = queue.popleft()
        if thing is None or isinstance(thing, int | float | str | bytes | np.generic):
            digest.update(repr(thing).encode())
        elif id(thing) not in seen:
            seen[id(thing)] = thing
            summary, children = _summarize(thing)
            digest.update(summary)
            queue.extend(children[: _MAX_OBJECTS - len(queue)])
    return digest.hexdigest()


def batch_fingerprint(batch: Any) -> int:
    """Return a digest of a batch's tensors and arrays, or of all of it if it has none. It is never 0.

    Other fields are left out since they may hold times or paths, and a device's tensors since reading them would wait.
    """
    digest, arrays, queue = xxhash.xxh3_64(), 0, deque([batch])
    for _ in range(_MAX_FIELDS):
        if not queue:
            break
        thing = queue.popleft()
        if isinstance(thing, torch.Tensor) and thing.dtype is torch.float64 and thing.ndim == 1:
            continue  # This is what Python's floats are collated into.
        if isinstance(thing, torch.Tensor | np.ndarray):
            arrays += 1
            is_at_hand = isinstance(thing, np.ndarray) or (type(thing) is torch.Tensor and thing.is_cpu)
            digest.update(_summarize(thing)[0] if is_at_hand else b"")
        elif isinstance(thing, list | tuple | Mapping):
            queue.extend(itertools.islice(thing.values() if isinstance(thing, Mapping) else thing, _MAX_FIELDS // 4))
    return (digest.intdigest() if arrays else int(fingerprint(batch), 16)) or 1


def is_same_on_all_ranks(value: Any, ranks: Ranks) -> bool:
    return len(set(ranks.allgather(fingerprint(value)))) == 1


def _summarize(thing: Any) -> tuple[bytes, list[Any]]:
    if shards.is_sharded(thing):
        return b"sharded", [shards.local(thing)]
    if isinstance(thing, torch.Generator):
        return bytes(raw_bytes(thing.get_state())), []
    if isinstance(thing, GENERATORS):
        return b"generator", [get_state(thing)]
    if type(thing) in (torch.Tensor, torch.nn.Parameter) and thing.layout is torch.strided and not thing.is_nested:
        return bytes(raw_bytes(thing.detach()[sample_of(thing.shape)])), []
    if isinstance(thing, np.ndarray):
        sample = np.asarray(thing[sample_of(thing.shape)])
        return (b"", list(sample.flat)) if sample.dtype.hasobject else (sample.tobytes(), [])
    if isinstance(thing, list | tuple):
        return b"%d" % len(thing), list(thing[:: len(thing) // _SAMPLE + 1])
    if isinstance(thing, deque | set | frozenset | Mapping):
        items = thing.items() if isinstance(thing, Mapping) else thing
        return b"%d" % len(thing), list(itertools.islice(items, _SAMPLE))
    if inspect.isroutine(thing) or inspect.isclass(thing) or inspect.ismodule(thing):
        return b"code", []
    if hasattr(thing, "__dict__"):
        return type(thing).__name__.encode(), [vars(thing)]
    return _ADDRESS.sub("", repr(thing)).encode(errors="replace"), []
