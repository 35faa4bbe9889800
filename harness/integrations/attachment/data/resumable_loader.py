"""A script's training loader, read one pass at a time through the controller's data streams."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from harness.checkpoint.state.objects import ObjectState
from harness.checkpoint.state.part import Part
from harness.integrations.attachment.data.accelerate_loaders import unwrap_loader
from harness.protocol.side_files.usage import Pace
from harness.ranks import Ranks
from harness.seeds import derive_seed
from harness.training.attributes.inventory import IsClosed
from harness.training.attributes.part import AttributesPart
from harness.training.attributes.tracker import AttributeTracker
from harness.training.data.indexed import IndexedStream
from harness.training.data.iterated import IteratedStream
from harness.training.data.private_generators import seed_the_unseeded
from harness.training.data.stream import END, TrainingStream, has_indices, length_of
from harness.training.state.restoring.new_inputs import NewInputs


@dataclass(frozen=True)
class DataSettings:
    seed: int  # It follows this rank's own seed, so the ranks draw alike just where the script has seeded them alike.
    ranks: Ranks
    device: torch.device
    is_secret: Callable[[str], bool]
    is_closed: IsClosed
    # The script may have edited the data by the time that it hands the loader over, in a resumed process further.
    as_built: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    pace: Pace | None = None
    new_inputs: NewInputs = field(default_factory=NewInputs)


class ResumableLoader:
    """Every rank reads its own loader whole, since the script has seen to the sharding."""

    def __init__(self, source: Any, settings: DataSettings, first_pass: int = 0) -> None:
        self.source = source
        self._settings = settings
        loader, roots, self._placer = unwrap_loader(source)
        with settings.as_built():
            self.attributes = AttributeTracker(roots, settings.device, settings.is_secret, is_closed=settings.is_closed)
            seed_the_unseeded(self.attributes.inventory, derive_seed(settings.seed, first_pass), settings.ranks.rank)
        self._attributes_part = AttributesPart(self.attributes, [])
        self._attributes_part.new_inputs = settings.new_inputs
        self._stream = _stream_of(loader, settings, self.attributes)
        self.pass_index = first_pass - 1
        self.position = 0  # how many batches of this pass have been handed out
        self.length = length_of(source)
        self.is_drained = self._has_read = False
        # The stream stays at the end of the last pass until it is asked for a batch. It resumes exactly from there.
        self._stream_is_behind = False

    def begin_pass(self, index: int | None = None) -> None:
        self.pass_index = self.pass_index + 1 if index is None else index
        self.position, self.length = 0, length_of(self.source)
        self.is_drained, self._stream_is_behind = False, True

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if self.is_drained:
            raise StopIteration
        if self._stream_is_behind:
            self._placer.begin_pass(self.pass_index)
            self._stream.go_to_pass(self.pass_index)
            self._stream_is_behind, self._has_read = False, True
        asked_at = time.perf_counter()
        batch = self._stream.next_of_pass()
        if (pace := self._settings.pace) is not None:
            pace.data_seconds += time.perf_counter() - asked_at
        if batch is END:
            self.is_drained = True
            self._placer.end_pass()
            raise StopIteration
        self.position += 1
        return self._placer.place(batch, is_last=self.position == self.length)

    def seek(self, pass_index: int, position: int) -> None:
        """Go to a position for which there is no saved state, by reading up to it."""
        self.begin_pass(pass_index)
        for _ in range(position):
            next(self, None)

    def parts(self, name: str) -> dict[str, Part]:
        position = ObjectState(self, per_rank=True, is_bookkeeping=True)
        return {f"{name}/position": position, f"{name}/attributes": self._attributes_part}

    def state_dict(self) -> dict[str, Any]:
        return {
            "pass": self.pass_index,
            "position": self.position,
            "length": self.length,
            "ranks": self._settings.ranks.size,
            "is_drained": self.is_drained,
            "stream_is_behind": self._stream_is_behind,
            "stream": self._stream.state_dict() if self._has_read else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state

    def catch_up(self) -> str | None:
        """Move to the loaded position once its attributes are restored. Return why that is not exact, if it is not."""
        saved, length = self._saved, length_of(self.source)
        if saved["ranks"] != self._settings.ranks.size or saved["length"] != length:
            share = saved["position"] * length // saved["length"] if length and saved["length"] else saved["position"]
            self.seek(saved["pass"], share)
            return (
                f"the loader's length was {saved['length']} and is now {length}" if saved["length"] != length else None
            )
        self.pass_index, self.position, self.length = saved["pass"], saved["position"], length
        self.is_drained, self._stream_is_behind = saved["is_drained"], saved["stream_is_behind"]
        if saved["stream"] is not None:
            self._has_read = True
            self._stream.load_state_dict(saved["stream"])
            for _ in self._stream.catch_up_aloud():
                pass
        return self._attributes_part.departure or self._stream.departure or self._stream.doubt

    def close(self) -> None:
        self._placer.end_pass()
        self._stream.close()


def _stream_of(loader: Any, settings: DataSettings, attributes: AttributeTracker) -> TrainingStream:
    if has_indices(loader):
        return IndexedStream(
            loader, settings.seed, settings.ranks, attributes, positions_itself=False, shards_itself=True
        )
    return IteratedStream(
        loader, settings.seed, settings.device, Ranks(), attributes, positions_itself=False, shards_itself=False
    )
