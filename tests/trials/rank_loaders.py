"""Training loaders of every kind, for several ranks."""

import torch
import torch.distributed as dist
from noisy import Records, noise, rank, record
from ranks import Calm

from trial_api import DataLoader


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, by_rank=False):
        self.by_rank = by_rank

    def indices(self):
        return range(rank(), 60, dist.get_world_size()) if self.by_rank else range(60)

    def __iter__(self):
        return (record(index, noise()) for index in self.indices())


class SizedStream(Stream):
    def __len__(self):
        return len(self.indices())


class StatefulStream(Stream):
    position = 0

    def __iter__(self):
        while self.position < 60:
            self.position += 1
            yield record(self.position - 1, noise())
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Batches(torch.utils.data.IterableDataset):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return iter(torch.utils.data.DataLoader(Stream(), self.size))


class Reads(Calm):
    def build_training_data_loader(self):
        records, options, ranks = Records(60), self.loader_options(), self.context.distributed
        if self.hparams.get("declared"):
            self.context.experimental.disable_auto_sharding()
        builders = {
            "shuffled": lambda: DataLoader(records, shuffle=True, **options),
            "odd": lambda: DataLoader(Records(17), shuffle=True, **options),
            "generator": lambda: DataLoader(Records(17), shuffle=True, generator=torch.Generator(), **options),
            "sampler": lambda: DataLoader(
                records, sampler=torch.utils.data.DistributedSampler(records, ranks.size, ranks.rank), **options
            ),
            "subset": lambda: DataLoader(
                torch.utils.data.Subset(records, range(ranks.rank, 60, ranks.size)), **options
            ),
            "unalike": lambda: DataLoader(
                records, shuffle=True, generator=torch.Generator().manual_seed(ranks.rank), **options
            ),
            "stream": lambda: DataLoader(Stream(), **options),
            "sized stream": lambda: DataLoader(SizedStream(), **options),
            "stateful stream": lambda: DataLoader(StatefulStream(), **options),
            "batched stream": lambda: DataLoader(Batches(options["batch_size"]), batch_size=None),
            "sharded stream": lambda: DataLoader(Stream(by_rank=True), **options),
            "sized sharded stream": lambda: DataLoader(SizedStream(by_rank=True), **options),
        }
        return builders[self.hparams["kind"]]()
