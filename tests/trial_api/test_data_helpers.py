import collections
import itertools

import numpy as np
import pytest
import torch

from trial_api import DataLoader, data_length, samplers, to_device

pytestmark = pytest.mark.oldest_torch
META = torch.device("meta")


def test_repeat_and_skip_keep_the_inner_length():
    skipped = samplers.SkipSampler(samplers.RepeatSampler(range(3)), skip=4)
    assert (len(skipped), list(itertools.islice(skipped, 4))) == (3, [1, 2, 0, 1])


def test_repeating_nothing_ends():
    assert list(samplers.RepeatSampler([])) == []


def test_ranks_share_without_padding():
    shares = [samplers.DistributedBatchSampler([[0], [1], [2], [3]], num_workers=3, rank=rank) for rank in range(3)]
    assert [list(share) for share in shares] == [[[0], [3]], [[1]], [[2]]]
    assert [len(share) for share in shares] == [2, 1, 1]


def test_the_reproducible_shuffle_reuses_one_generator():
    sampler, generator = samplers.ReproducibleShuffleSampler(range(9), seed=4), np.random.RandomState(4)
    assert [list(sampler), list(sampler)] == [generator.permutation(9).tolist() for _ in range(2)]


def test_get_data_loader_repeats_then_shards_then_skips():
    loader = DataLoader(range(6), batch_size=2, prefetch_factor=2).get_data_loader(True, skip=1, num_replicas=2, rank=1)
    assert [batch.tolist() for batch in itertools.islice(loader, 3)] == [[0, 1], [4, 5], [2, 3]]


def test_a_batch_keeps_its_structure_when_moved(caplog):
    pair = collections.namedtuple("Pair", "left right")
    moved = to_device(
        {"pair": pair(torch.ones(1), np.ones(2)[::-1]), "names": ["a", "b"], "n": (np.array(["x"]),)}, META
    )
    assert type(moved["pair"]) is pair
    assert (moved["pair"].left.device, moved["pair"].right.device) == (META, META)
    assert (moved["names"], type(moved["n"][0])) == (["a", "b"], np.ndarray)
    assert [record.args for record in caplog.records] == [("str",), ("ndarray",)]


def test_data_length():
    assert data_length({"inputs": [np.zeros((5, 2))]}) == 5
    with pytest.raises(TypeError, match="Override get_batch_length"):
        data_length(object())
