"""Seeds the random generators that a dataset, its transforms or a `collate_fn` hold for themselves."""

import logging
import random
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

from harness.seeds import derive_seed
from harness.text import abbreviate
from harness.training.attributes.inventory import (
    COLLATE,
    DATASET,
    SAMPLER,
    TRAINING_DATA,
    VALIDATION,
    Inventory,
    label_of,
    owner_of,
)
from harness.training.attributes.kinds import is_own
from harness.training.attributes.nodes.base import CONTENTS, Node
from harness.training.attributes.nodes.keyed import ObjectNode
from harness.training.data.loader_workers import WorkerInit
from harness.training.data.system_seeds import has_a_system_seed
from harness.training.state.rng import GlobalRng

_log = logging.getLogger("harness")
_BATCHES_WATCHED = 3


def _seed(node: Node, seed: int) -> None:
    generator, seed = node.thing, derive_seed(seed, node.path)
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif not isinstance(generator, torch.Generator):
        generator.seed(seed % 2**32)
    elif generator.device.type == "cpu":
        generator.manual_seed(seed)


def seed_the_unseeded(inventory: Inventory, seed: int, rank: int) -> None:
    """Seed the data's generators that took their seed from the operating system, so that two runs are alike.

    Only NumPy's tell where their seed came from. One of Python's is taken to be like a NumPy generator beside it.
    """
    generators = [node for node in inventory.generators() if node.root in (*TRAINING_DATA, VALIDATION)]
    unseeded = [node for node in generators if has_a_system_seed(node.thing)]
    owners = set(map(owner_of, unseeded))
    for node in generators:
        if node in unseeded or (isinstance(node.thing, random.Random) and owner_of(node) in owners):
            _seed(node, derive_seed(seed, "unseeded", 0 if node.root == SAMPLER else rank))
            node.rebase(CONTENTS)


class SeededIndices:
    """Reseeds the loader worker that unpickles it, which it does just before fetching.

    Wrapping the dataset would do the same, but `get_worker_info().dataset` would no longer be the trial's.
    """

    def __init__(self, seed: int, indices: Any) -> None:
        self._arguments = seed, indices

    def __reduce__(self) -> tuple[Any, ...]:
        return _begin_batch, self._arguments


def _begin_batch(seed: int, indices: Any) -> Any:
    assert SeededWorker.in_this_process is not None
    SeededWorker.in_this_process.begin_batch(seed, indices)
    return indices


class SeededWorker:
    """Makes each batch of a loader worker depend on its seed alone, and not on the batches before it."""

    in_this_process: ClassVar["SeededWorker | None"] = None

    def __init__(self, loader: DataLoader[Any], inventory: Inventory) -> None:
        # A forked worker has the trial's own objects, so it need not list them again at the start of each pass.
        self._inventory = inventory
        self._init = WorkerInit(loader.worker_init_fn)
        self._collate: Callable[[Any], Any] = loader.collate_fn
        self._is_batched = loader.batch_sampler is not None
        self.names_its_state = True  # Once in an attempt is enough.
        self._batches = 0
        self._counters: set[tuple[ObjectNode, Any]] = set()

    def start(self, worker_id: int) -> None:
        """Serve as the loader's `worker_init_fn`."""
        SeededWorker.in_this_process = self
        self._init(worker_id)
        self.names_its_state &= worker_id == 0
        info: Any = get_worker_info()
        self._dataset = info.dataset
        self._generators = self._inventory.generators()
        self._find_new_generators()

    def __getstate__(self) -> dict[str, Any]:
        """Leave the trial's objects behind, since a spawned worker has copies of them."""
        return vars(self) | {"_inventory": Inventory({})}

    def _find_new_generators(self) -> bool:
        """Look for generators that are not known yet, and return whether there were any."""
        if id(self._dataset) in self._inventory.by_id and not self._inventory.lacks_objects_of(TRAINING_DATA):
            return False
        self._inventory = Inventory({DATASET: self._dataset, COLLATE: self._collate})
        known = {id(node.thing) for node in self._generators}
        new = [node for node in self._inventory.generators() if id(node.thing) not in known]
        self._generators += new
        return bool(new)

    def begin_batch(self, seed: int, indices: Any) -> None:
        self._request = seed, indices
        GlobalRng().seed(seed)
        for node in self._generators:
            _seed(node, seed)

    def collate(self, records: Any) -> Any:
        """Serve as the loader's `collate_fn`."""
        self._batches += 1
        if self._batches == 1 and self._find_new_generators():
            records = self._fetch_again()  # The dataset makes its generator on first use, too late to be seeded.
        if self.names_its_state and self._batches <= _BATCHES_WATCHED:
            self._watch_for_counters()
        return self._collate(records)

    def _fetch_again(self) -> Any:
        seed, indices = self._request
        self.begin_batch(seed, indices)
        if not self._is_batched:
            return self._dataset[indices]
        fetch_all = getattr(self._dataset, "__getitems__", None)
        return fetch_all(indices) if fetch_all else [self._dataset[index] for index in indices]

    def _watch_for_counters(self) -> None:
        """Name the numbers that change with every batch. No checkpoint can reach them here."""
        objects = (
            node for node in self._inventory.nodes if isinstance(node, ObjectNode) and node.root in TRAINING_DATA
        )
        own = [node for node in objects if is_own(type(node.thing))]
        if self._batches == 1:
            for node in own:
                node.begin(0)
            return
        moved = {(node, key) for node in own for key in node.look() if type(node.get(key)) in (int, float)}
        self._counters = moved if self._batches == 2 else moved & self._counters
        if self._counters and self._batches == _BATCHES_WATCHED:
            _log.warning(
                "%s changes in the loader's workers, where it cannot be saved. If the records depend on it, a resume "
                "will not be exact: derive it from the index, or use num_workers=0.",
                abbreviate(sorted(label_of(*each) for each in self._counters)),
            )
