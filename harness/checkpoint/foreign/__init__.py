"""One module for each layout of checkpoint, with `detect(source)` and `read(source)`."""

from typing import Protocol

from harness.checkpoint.foreign import deepspeed, determined, distributed, ignite, lightning, state_file, trainer_folder
from harness.checkpoint.foreign.source import Source
from harness.checkpoint.format import reader
from harness.checkpoint.format.saved_state import SavedState


class Layout(Protocol):
    def detect(self, source: Source) -> bool: ...
    def read(self, source: Source) -> SavedState: ...


# The first that detects a source reads it.
LAYOUTS: tuple[Layout, ...] = (
    reader,
    deepspeed,
    trainer_folder,
    distributed,
    determined,
    lightning,
    ignite,
    state_file,
)
