import threading

import psutil
import torch

from harness.checkpoint.write.staging import Staging

SIZE = 64 << 20


def growth_while(work):
    before = psutil.Process().memory_info().rss
    work()
    return psutil.Process().memory_info().rss - before


def test_memory_is_touched_ahead_of_a_save_unless_that_is_due_already():
    staging, is_needed_now = Staging(1, torch.device("cpu")), threading.Event()
    is_needed_now.set()
    assert growth_while(lambda: staging.prepare(SIZE, is_needed_now)) < SIZE / 4
    state = {"weights": torch.rand(SIZE // 8)}
    assert staging.copy(state, set())["weights"].equal(state["weights"])
    is_needed_now.clear()
    assert growth_while(lambda: staging.prepare(SIZE, is_needed_now)) > SIZE / 4
