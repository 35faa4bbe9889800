"""`Reducer.AVG` weighs each record alike."""

import numpy as np
import pytest
import torch

from harness.ranks import Ranks
from harness.training.metrics import BatchSize, records_in, reduce_validation
from trial_api import Reducer, TrialError
from trial_api._batches import data_length

TRIAL = """
import torch
from noisy import Noisy
from trial_api import DataLoader

RIGHT = [1.0] * 64 + [0.0]

class Trial(Noisy):
    def build_validation_data_loader(self):
        if self.plan["kind"] == "list":
            return [{"name": "part", "right": each} for each in torch.tensor(RIGHT).split(64)]
        # Time comes first, so a batch's first dimension is not its size.
        size = 64 // self.context.distributed.size
        return DataLoader(RIGHT, size, collate_fn=lambda each: {"right": torch.tensor([each] * 3)})

    def evaluate_batch(self, batch):
        return {"loss": batch["right"].mean()}

class Counting(Trial):
    def get_batch_length(self, batch):
        return 3 if batch["right"].shape[1] > 1 else 1
"""


@pytest.mark.oldest_torch
@pytest.mark.parametrize(
    ("trial", "kind", "ranks", "expected"),
    [
        ("Trial", "loader", 1, 64 / 65),
        ("Trial", "loader", 2, 64 / 65),
        ("Trial", "list", 1, 64 / 65),
        ("Counting", "loader", 1, 3 / 4),
    ],
)
def test_64_right_of_65(lab, trial, kind, ranks, expected):
    lab.write("averaged.py", TRIAL)
    result = lab.run(f"averaged:{trial}", 1, data={"kind": kind}, resources={"slots_per_trial": ranks})
    assert result.history(group="validation") == [(1, pytest.approx(expected, rel=1e-12))]


def reduced(values, sizes, reducer=Reducer.AVG):
    return reduce_validation([{"m": value} for value in values], [BatchSize(None, n) for n in sizes], reducer, Ranks())[
        "m"
    ]


def test_each_kind_of_value():
    assert reduced([1.0, None, 0.0], [3, 5, 1]) == 0.75
    assert reduced([np.ones(3), np.zeros(1)], [3, 1]) == 0.75  # one for each record
    assert reduced([np.ones(2), np.zeros(2)], [3, 1]) == 0.75  # one for each class
    assert reduced([1.0, float("nan")], [3, 0]) == 1  # of a batch with no record
    assert reduced([1.0, 2.0], [3, 1], Reducer.SUM) == 3


@pytest.mark.parametrize(
    ("fetched", "lengths", "records"),
    [
        pytest.param([5, 5, 3], [5, 4, 2], [5, 4, 2], id="collate_fn drops some"),
        pytest.param([8, 8, 1], [8, 8, 8], [8, 8, 1], id="time comes first"),
        pytest.param([8, 8, 1], [1, 1, 1], [8, 8, 1], id="packed into one row"),
        pytest.param([8, 2], [None, None], [8, 2], id="an object without a length"),
        pytest.param([None, None], [8, 2], [8, 2], id="no loader counts"),
    ],
)
def test_the_records_in_each_batch(fetched, lengths, records):
    assert records_in(list(map(BatchSize, fetched, lengths))) == records


def test_batches_that_cannot_be_counted_are_refused():
    assert reduced([1.0], [None]) == 1
    with pytest.raises(TrialError, match="Define get_batch_length"):
        reduced([1.0, 0.0], [None, None])


@pytest.mark.parametrize(
    ("batch", "records"),
    [
        (["a", "b"], 2),
        ({"id": 7, "x": torch.ones(3, 2)}, 3),
        ((torch.tensor(1), np.ones(4)), 4),
        (("text", 1), 1),
        ([("a", "b"), torch.ones(2)], 2),
    ],
)
def test_the_length_of_a_batch(batch, records):
    assert data_length(batch) == records
