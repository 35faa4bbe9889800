"""What only a GPU runs."""

import pytest
import torch

from harness.checkpoint.write.gpu_copy import sums_of
from harness.training.data.gpu_feed import GpuFeed
from tests.support.lab import LEARNED, saved_state
from tests.training.state.test_faults import EVERY_FOUR, KEEP_ALL

needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.oldest_torch
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_sums_tell_a_change_to_one_element_or_to_all(dtype):
    weights = torch.rand(64, 64, generator=torch.Generator().manual_seed(0)).to(dtype)
    nudged = weights.clone()
    nudged[5, 7] = torch.nextafter(weights[5, 7], torch.tensor(2, dtype=dtype))
    assert torch.equal(sums_of([weights]), sums_of([weights.clone()]))
    for changed in (nudged, weights * 0.5, -weights, weights.roll(2)):
        assert not torch.equal(sums_of([weights]), sums_of([changed]))


@needs_a_gpu
@pytest.mark.parametrize("trial", ["noisy:Noisy", "frozen:WritesEarly"])
def test_a_background_save_holds_exactly_its_step(lab, monkeypatch, trial):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    checkpoint = lab.run(trial, **EVERY_FOUR, **KEEP_ALL).checkpoints[0]
    assert checkpoint["batches"] < 12
    assert saved_state(checkpoint["path"], LEARNED) == lab.run(trial, checkpoint["batches"]).learned()


@needs_a_gpu
def test_a_batch_is_safe_from_a_loader_that_refills_its_buffer():
    feed, buffer, arrived = GpuFeed(torch.device("cuda", 0)), torch.empty(1 << 22, pin_memory=True), []
    for number in range(8):
        arrived.append(feed.moved({"inputs": [buffer.fill_(number)], "name": "a"})["inputs"][0])
    assert [each.unique().tolist() for each in arrived] == [[number] for number in range(8)]
