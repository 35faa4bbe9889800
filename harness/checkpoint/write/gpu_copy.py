"""Copies state off a GPU while training goes on.

Parameters and optimizer state go on a side stream, which only the next optimizer step waits for. A trial may write to
them sooner, through `.data`, so each is summed before and after. The rest is copied in training's own order.
"""

from collections.abc import Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

_SAMPLE = 256
_Pair = tuple[torch.Tensor, torch.Tensor]  # a copy on the host, and its source


class GpuCopy:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pinned: int | None = None
        self._events: list[torch.cuda.Event] = []
        self._aside: list[_Pair] = []
        self._sums: torch.Tensor | None = None
        self._overlaps = True

    def pin(self, buffer: torch.Tensor) -> None:
        """Pin the buffer in place, since torch's pinned allocator would round its size up to a power of two."""
        self.unpin()
        runtime: Any = torch.cuda.cudart()

        def register() -> None:
            with torch.cuda.device(self._device):
                if int(runtime.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0)) == 0:
                    self._pinned = buffer.data_ptr()

        with ThreadPoolExecutor(1) as thread:  # a refusal stays with its thread, and would fail that one's next kernel
            thread.submit(register).result()

    def unpin(self) -> None:
        if self._pinned is not None:
            runtime: Any = torch.cuda.cudart()
            with torch.cuda.device(self._device):
                runtime.cudaHostUnregister(self._pinned)
            self._pinned = None

    def begin(self, pairs: Sequence[_Pair], only_stepped: Set[int]) -> list[_Pair]:
        """Start the copies from this GPU, and return the other pairs.

        `only_stepped` has the addresses of the tensors that only an optimizer should write.
        """
        training = torch.cuda.current_stream(self._device)
        own = [pair for pair in pairs if pair[1].device == self._device]
        goes_aside = [
            self._overlaps and source.data_ptr() in only_stepped and _can_be_summed(source) and _can_be_summed(copy)
            for copy, source in own
        ]
        self._aside = [pair for pair, aside in zip(own, goes_aside, strict=True) if aside]
        self._sums = sums_of([source for _, source in self._aside]).to("cpu", non_blocking=True)
        for copy, source in (pair for pair, aside in zip(own, goes_aside, strict=True) if not aside):
            copy.copy_(source, non_blocking=True)
        self._stream.wait_stream(training)
        with torch.cuda.stream(self._stream):
            for copy, source in self._aside:
                copy.copy_(source, non_blocking=True)
        self._events = [self._stream.record_event()]
        return [pair for pair in pairs if pair[1].device != self._device]

    def hold_back_training(self, *_: object) -> None:
        """Make the device, but not the host, wait for the copy. This is an optimizer's pre-step hook."""
        for event in self._events:
            torch.cuda.current_stream(self._device).wait_event(event)

    def finish(self) -> bool:
        """Wait for the copy, on the writer's thread. Return whether it is consistent; if not, stop overlapping."""
        for event in self._events:
            event.synchronize()
        (aside, self._aside), self._events = (self._aside, []), []
        is_whole = self._sums is None or torch.equal(self._sums, sums_of([copy for copy, _ in aside]))
        self._sums, self._overlaps = None, self._overlaps and is_whole
        return is_whole


def _can_be_summed(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes > 0 and tensor.nbytes % 4 == tensor.data_ptr() % 4 == 0


def sums_of(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Sum each tensor's bits as integers, so that every device gets the same result.

    With each sum goes a sample, since a change to all elements alike may leave the sum as it was.
    """
    found = []
    for words in (each.reshape(-1).view(torch.int32) for each in tensors):
        found += [words.sum(0, keepdim=True, dtype=torch.int32), words[:: len(words) // _SAMPLE + 1]]
    return torch.cat(found) if found else torch.zeros(0, dtype=torch.int32, device="cpu")
