import pytest
import torch

from harness.checkpoint.write.state_snapshot import StateSnapshot
from harness.ranks import Ranks


@pytest.mark.parametrize("index", [0, 12_345, 77_777, -1])
def test_a_light_snapshot_notices_one_element_that_was_written_through_data(index):
    state = {"model": {"weight": torch.zeros(100_000)}}
    snapshot = StateSnapshot(state, {}, Ranks(), is_light=True)
    assert snapshot.changed_parts(state) == ({}, set())
    state["model"]["weight"].data[index] = 1
    assert snapshot.changed_parts(state) == ({}, {"model"})
