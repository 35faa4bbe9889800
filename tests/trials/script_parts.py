"""What the tests' plain scripts share. None of them seeds itself, and all their data is random."""

import hashlib
import json
import os
import random
import signal
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset, get_worker_info

PLAN = json.loads(sys.argv[1])
RATE = float(sys.argv[2])


def has(feature):
    return feature in PLAN["variant"]


def rank():
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


def during_step(step):
    """Pause or kill the last rank in each step of the plan, once."""
    is_last = not torch.distributed.is_initialized() or rank() == torch.distributed.get_world_size() - 1
    for kind, number in (("pauses", signal.SIGTERM), ("kills", signal.SIGKILL)):
        if is_last and step in PLAN[kind] and not (done := Path(f"{kind}-{step}")).exists():
            done.touch()
            os.kill(os.getpid(), number)


def end_with(model, **facts):
    tensors = (each.detach().float().numpy().tobytes() for each in model.state_dict().values())
    if rank() == 0:
        with Path("ends.jsonl").open("a") as ends:
            print(json.dumps({"weights": hashlib.sha256(b"".join(tensors)).hexdigest(), **facts}), file=ends)


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 1))


class Points(Dataset):
    def __init__(self, size):
        self.x = torch.randn(size, 4)
        self.generator = np.random.default_rng()
        self.noise = 0.1

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = torch.randn(4) + random.random() + np.random.rand() + self.generator.random()
        return {"x": self.x[index] + self.noise * noise, "labels": self.x[index].sum(0, keepdim=True)}


class ValidationPoints(Points):
    def __getitem__(self, index):
        return {"x": self.x[index] + 0.1 * torch.randn(4), "labels": self.x[index].sum(0, keepdim=True)}


class Stream(IterableDataset):
    def __init__(self, size):
        self.points = Points(size)
        self.points.generator = np.random.default_rng(0)

    def __iter__(self):
        info = get_worker_info()
        order = random.sample(range(info.id if info else 0, len(self.points), info.num_workers if info else 1), k=10)
        return (self.points[index] for index in order)


def workers():
    return {"num_workers": 2 * (has("workers") or has("persistent")), "persistent_workers": has("persistent")}
