"""Moves batches to a GPU on a stream of their own, so that each arrives while the last is being trained on."""

from typing import Any

import torch


class GpuFeed:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)

    def moved(self, batch: Any) -> Any:
        """Return the batch with its plain tensors on the GPU. Whatever else it holds is left to `to_device`."""
        training = torch.cuda.current_stream(self._device)

        def move(item: Any) -> Any:
            if type(item) in (list, tuple):
                return type(item)(map(move, item))
            if type(item) is dict:
                return {key: move(value) for key, value in item.items()}
            if not (type(item) is torch.Tensor and item.is_cpu and item.layout is torch.strided) or item.requires_grad:
                return item
            # Always copy, since a loader may refill its own pinned buffer before the transfer has run.
            pinned = torch.empty_like(item, pin_memory=True).copy_(item)
            with torch.cuda.stream(self._stream):
                arriving = pinned.to(self._device, non_blocking=True)
            arriving.record_stream(training)
            return arriving

        batch = move(batch)
        training.wait_stream(self._stream)
        return batch
